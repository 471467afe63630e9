"""Starts the ranks of a job, watches them, and restarts them after a failure.

engines      the table of engines
local/       this host, alone or as one of several elastic nodes, on torch's elastic agent
slurm/       a Slurm batch job, or steps in an allocation
ray/         a Ray cluster
devices      SharedEngine, for a caller that shares a set of devices out among its jobs
supervise/   one rank's process, which every engine uses: signals, hangs and how it ended
job          Job, Engine and Handle: what callers use, and what an engine implements
policy       decides whether to restart after an attempt (one start of all the ranks)
environment  gives each job of one process its own environment variables
"""
