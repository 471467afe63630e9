"""Order and randomness applied to a data set: steps, their state, and worker processes."""
