"""Arrow IPC: `messages` finds a file's messages, `decoder` decodes them, and `format` uses both."""
