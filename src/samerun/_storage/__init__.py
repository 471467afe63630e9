"""Bytes: finding files, reading them locally or from a URL, and the cache that a host shares."""
