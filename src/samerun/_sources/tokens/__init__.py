"""Flat token files: `files` finds and checks them, with `headers`, and `source` reads them."""
