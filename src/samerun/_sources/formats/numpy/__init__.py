"""NumPy's files: `npy` reads the rows of arrays, and `npz` finds arrays in an archive."""
