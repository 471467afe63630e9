"""Index arithmetic: (seed, epoch, position) to sample ids and seeds, and ids to ranks.

Everything here is a stored format. A state saved today must mean the same samples and draws in
every later release, so a change needs a new `ALGORITHM` beside the old one. `tests/golden` pins it.
"""

ALGORITHM = "samerun-1"
