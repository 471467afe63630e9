"""How a data set's samples are computed.

A `Recipe` is a tree of `nodes`, which only maps ids to sources. The `interpreter` reads the sources
and applies the transforms, and `seeding` adds random seeds and checks. `reader` runs a recipe for a
loader, `data[i]` and the operations. `gathering` has the fast paths.
"""
