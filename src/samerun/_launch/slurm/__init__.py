"""The Slurm engine.

The launcher writes the `batch` script, submits it through `commands`, and is then only `following`
the job and its `log`. Inside the job, the script runs `task` for each rank and `verdict` after each
attempt. Scripts that are already queued name these two modules, so their arguments must not change.
"""
