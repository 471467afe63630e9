"""WebDataset: `tar` finds the members, `format` groups them into rows, `members` decodes them."""
