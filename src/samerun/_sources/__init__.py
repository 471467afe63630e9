"""Where samples come from. A source has a length, a fingerprint, and rows by id (see `base`).

`objects` wraps data in memory, and `tokens` reads flat token files. `opening` serves
`samerun.read`: with `folders` it picks the files and their format, and the class for that
format in `formats` reads them with the machinery in `files`.
"""
