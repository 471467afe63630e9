"""The loop behind `Run.steps`, and all that happens between its steps.

- `steps`: the run's position, and handing out steps until the end or SIGTERM.
- `resume`: giving every rank the run's starting state, from a checkpoint or from rank 0.
- `watches`: the checks for what a script does behind the run's back, such as leaving a step.
- `sigterm`: putting SIGTERM off until a step boundary.
"""
