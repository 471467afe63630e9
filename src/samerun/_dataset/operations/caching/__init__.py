"""`cache`: samples are encoded by their `layouts`, and read back through a `source`.

`replay` checks that a stream still yields the items that stored chunks were made from.
"""
