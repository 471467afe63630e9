"""Where samples come from: a module per kind, each with a length, a fingerprint and rows by id."""
