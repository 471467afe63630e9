"""The training job of `samerun demo`. It uses samerun as any program would: by its public names."""

WINDOW = 65
GLOBAL_BATCH_SIZE = 24
MICRO_BATCH_SIZE = 4
