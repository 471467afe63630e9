"""Flat token files: `files` finds and checks them, with `headers`, and `source` reads them."""

from samerun._sources.tokens.source import TokenSource as TokenSource  # TRANSITION
