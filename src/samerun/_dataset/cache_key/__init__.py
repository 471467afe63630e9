"""Hashing code and data into a `key`, by `digests` of all that they and their `bytecode` reach."""
