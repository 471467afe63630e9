"""Index arithmetic: (seed, epoch, position) to sample ids and seeds, and ids to ranks.

Everything here is a stored format. A state saved today must mean the same samples and random
numbers in every later release, so a change needs a new `ALGORITHM` beside the old one.
`tests/golden` pins it. A *position* counts the samples of an epoch in the order they are read.

- `schedule` cuts an order into steps and ranks' shares, without the skipped steps.
- `order` holds all that decides the global batches.
- `mixture` blends the sources of a `Mix`. `epoch_order` is the order of one data set.
- `permutation` is `shuffle=True`, and `block_shuffle` is `shuffle="blocks"`.
- `weights` draws samples in place of a shuffle, and `lengths` sorts a global batch.
- `sizes` finds the epochs among steps whose sizes change.
- `seeds` derives all keys, and `packing` plans the rows of `pack()`.
"""

ALGORITHM = "samerun-1"
