"""The state that training changes, and how it is laid out over the ranks.

- `layout`: the plain layout, through which a run clips, digests, saves and loads its state.
- `sharded_layouts`: the layouts for ZeRO-1 and for DTensors, and the choice of one.
- `zero1`: dividing an optimizer's state and its step among the ranks.
- `stochastic_rounding`: stepping bfloat16 weights in float32, and rounding them without bias.
- `training_state`: the model, the optimizer, the extras and the global generators.
- `flags`: `requires_grad` and `training`, which no `state_dict` holds.
- `settings`: warnings of hyperparameters that a resume or a scheduler overwrites.
- `finite`: finding NaN and infinity.
"""
