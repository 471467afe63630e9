"""WebDataset: `members` finds and decodes a tar's members, and `format` groups them in rows."""
