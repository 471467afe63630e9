"""A copy of a run in another place, for machines whose disk dies with them. Only rank 0 uses it.

- `uploader`: the thread that sends in the background, and waiting for it.
- `transfer`: what is sent, fetched and deleted, and who may do so.
- `format`: the mirror's files.
"""
