"""Arrow IPC: `messages` finds a file's messages, and `format` indexes and decodes them."""
