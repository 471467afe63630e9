"""`pack`: the `documents` are measured once, and read `in_place` if they are stored."""
