"""`save`: samples become `rows`, which wait in `staging` until a `writer` puts them in a `folder`.

To add a format, subclass `ShardWriter` in a new module, and give it a line in `save.WRITERS`.
"""
