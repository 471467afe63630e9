"""The loop behind `Run.steps`, and all that happens between its steps.

- `steps`: the run's position, and handing out steps until the end or SIGTERM.
- `resume`: giving every rank the run's starting state, from a checkpoint or from rank 0.
- `finding`: finding and verifying that checkpoint, in the run's folder or in its parent's.
- `watches`: detecting what a script does that a resume would not repeat, like a half-done step.
- `saving`: whether a step needs a checkpoint, and what it records.
- `steering`: what `run.save` and `run.stop` have asked for.
- `between_loops`: the code that a script runs between two loops, which a resume repeats.
- `recorder`: the journal's lines, with `metrics` for `run.log`'s checks, and the `progress_bar`.
- `sigterm`: deferring SIGTERM until the current step has ended.
"""
