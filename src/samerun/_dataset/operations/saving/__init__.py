"""`save`: samples become `rows`, which a `writer` turns into the shards of a `folder`.

To add a format, subclass `ShardWriter` in a new module, and give it a line in `save.WRITERS`.
"""
