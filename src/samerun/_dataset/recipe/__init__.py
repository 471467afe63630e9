"""How a data set's samples are computed.

A `Recipe` is a tree of `nodes`, which only maps ids to sources. The `interpreter` says how samples
and batches are made from that, and `seeding` adds random seeds and checks to it. `reader` runs it
for a loader, `data[i]` and the operations. `gathering` has the fast paths.
"""
