"""Checks for mistakes in the user's code that would silently change a run.

`own_generators` finds random generators that cannot be seeded, `reuse` buffers that are filled
again, and `restarts` streams that start differently each time. `trial` runs code without leaving
traces in its variables, which `holders` finds.
"""
