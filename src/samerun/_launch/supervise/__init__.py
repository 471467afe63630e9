"""Watching ranks, for every engine.

`rank` is the program that a rank runs. `rank_process` watches one from outside, with `hangs`.
`attempt` keeps the ranks of one host together.
"""
