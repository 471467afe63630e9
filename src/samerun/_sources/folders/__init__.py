"""Finding a folder's splits and non-data files, from file names and its data set card (README)."""
