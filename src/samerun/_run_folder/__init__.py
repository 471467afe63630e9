"""A run's folder on the disk. Nothing here imports torch or knows of ranks, so any tool can use it.

- `recorder`: what a training run writes into the journal, and when.
- `replay`: comparing the steps that a resume computes again with their earlier journal lines.
- `folder`: the folder as a whole, which is locked while a run trains in it.
- `checkpoints`: the checkpoint directory: listing, publishing and deleting checkpoints.
- `manifest`: one checkpoint's manifest, and checking its files against that.
- `lock`: keeping a second live run out of the folder.
- `fsync`: waiting until files are on the disk.
"""
