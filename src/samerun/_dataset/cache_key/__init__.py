"""Hashing code and data into the key of a stored result.

`key` is the entry point. It takes `digests` of values, for which `bytecode` tells what a function
refers to, and `memories` accounts for what memoised functions hold.
"""
