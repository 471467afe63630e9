"""NumPy's `npy` and `npz` files, whose rows the same `source` reads."""
