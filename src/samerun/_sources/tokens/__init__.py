"""Flat token files: `source` lists, checks and reads them. `headers` parses tools' headers."""
