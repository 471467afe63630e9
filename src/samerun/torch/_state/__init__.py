"""The state that training changes, and how it is laid out over the ranks.

- `choose`: the one place that picks a layout.
- `layout`: `Layout`, through which a run clips, digests, saves and loads its state. `zero1` and
  `sharded` hold its subclasses.
- `training_state`: the model, the optimizer, the extras and the global generators.
- `optimizer_checks`: refusing optimizers that a layout would make inexact.
- `flags`: `requires_grad` and `training`, which no `state_dict` holds.
- `settings`, `learning_rates`: warnings of hyperparameters that a resume or a scheduler overwrites.
- `finite`: finding NaN and infinity.
"""
