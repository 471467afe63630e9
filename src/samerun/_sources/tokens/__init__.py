"""Flat token files: `source` lists, checks and reads them. `headers` knows other tools' headers."""
