"""A copy of a run in another place, for machines whose disk dies with them. Only rank 0 uses it.

- `uploader`: the thread that sends in the background, and waiting for it.
- `sender`: one pass from the folder to the mirror, and who may make it.
- `fetcher`: from the mirror to the folder, when a run starts.
- `pair`: what both know of a folder and its mirror.
- `format`: the mirror's files.
"""
