"""The on-disk cache that all of a user's processes share.

- `store`: entries that are built in one go, such as indexes and decoded blocks.
- `results`: the output of `Dataset.cache()`, which is appended to and survives a kill.
- `eviction`: which files go when the cache is full.
- `open_maps`: the entries that one process has memory-mapped.
- `inputs`: the files that a user's function read, which a cached result depends on.
"""
