"""What all file formats share.

`format` is the interface that a format implements, and `source` the base class of its result. Most
formats describe each file in an index, which `shards` keeps and merges. `records` and `tables`
are the two ways to gather rows from indexed files, and `block_layout` is how the cache holds a
table. `schema`, `conform` and `columns` take values from a file's Arrow types to a batch's columns.
"""
