"""`pack`: the `documents` are measured once, and rows are then read through a plan."""
