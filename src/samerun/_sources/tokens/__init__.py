"""Flat token files."""

from samerun._sources.tokens.source import TokenSource as TokenSource  # TRANSITION
