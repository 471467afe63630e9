"""Watching ranks, for every engine.

`rank` is the program that a rank runs. `rank_process` watches one rank from its parent, and `hangs`
tells whether the rank is hung. `attempt` ends a host's ranks once one fails or stops.
"""
