"""Samples and batches as values: collating, copying and comparing them, and seeding transforms."""
