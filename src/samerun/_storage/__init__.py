"""Bytes: finding files, reading them from a disk or a URL, and the cache that a host shares.

`listing` turns paths into `File`s, which are local (`file`) or behind a URL (`remote`). `content`
reads one by position, through `cache` if it is compressed. Nothing here knows about rows.
"""
