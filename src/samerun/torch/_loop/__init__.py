"""The loop behind `Run.steps`, and all that happens between its steps.

- `steps`: the run's position, and handing out steps until the end or SIGTERM.
- `resume`: giving every rank the run's starting state, from a checkpoint or from rank 0.
- `checkpointing`: taking a checkpoint between two steps, and seeing it to its end.
- `watches`: the checks for what a script changes behind the run's back.
- `unfinished`: noticing a step whose body was left half done.
- `sigterm`: putting SIGTERM off until a step boundary.
- `shared_folder`: making the run's folder, and checking that all ranks see it.
"""
