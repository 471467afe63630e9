"""The Slurm engine, which submits a `batch` script and then only follows the job and its log.

Inside the job, the script runs `task` for each rank and `verdict` after each attempt. Scripts that
are already queued name these two modules, so their arguments must not change.
"""
