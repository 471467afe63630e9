"""The state that training changes, and how it is laid out over the ranks.

- `layout`: the layouts, through which a run clips, digests, saves and loads its state.
- `zero1`: dividing an optimizer's state and its step among the ranks.
- `training_state`: the model, the optimizer, the extras and the global generators.
- `flags`: `requires_grad` and `training`, which no `state_dict` holds.
- `settings`: warnings of hyperparameters that a resume or a scheduler overwrites.
- `finite`: finding NaN and infinity.
"""
