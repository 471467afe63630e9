"""The audit of anyone's loader: run it in real processes, and compare what came out.

`launch` starts the ranks, whose program is `record`. `rows`, `frameworks` and `probe` turn what a
loader yields into a `trace` of digests. From there on all is pure: `evidence` decides what a sample
is, `coverage`, `randomness` and `order` make the findings, and `report` and `page` show them.
"""
