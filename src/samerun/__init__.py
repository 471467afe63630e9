"""The same training run on any number of workers."""
