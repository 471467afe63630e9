"""A run's folder on the disk. Nothing here imports torch or knows of ranks, so any tool can use it.

- `folder`: the folder as a whole, and what a training run writes into its journal.
- `checkpoints`: the checkpoint directory: listing, publishing and deleting checkpoints.
- `manifest`: one checkpoint's manifest, and checking its files against that.
- `lock`: keeping a second live run out of the folder.
"""
