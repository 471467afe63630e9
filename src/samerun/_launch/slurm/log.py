from samerun._launch.slurm.engine import LogTail as LogTail  # TRANSITION
