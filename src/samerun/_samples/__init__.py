"""Samples and batches as values: collating, copying and cutting them, and seeding their draws."""
