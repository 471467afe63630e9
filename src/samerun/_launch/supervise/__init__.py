"""Watching ranks, for every engine.

`rank` is the program that a rank runs. `rank_process` watches one from outside, with `hangs`, and
gives one of `exits`. `attempt` joins the ranks of one host; `cluster_rank` is a rank by itself.
"""
