"""`plan_memory`: the fastest way to train in a given memory, among those that keep the bits.

- `plan`: the public function and its result. `following` and `guards` are a `Run`'s side of that.
- `search`: the choices, the best of them, and what would fit if none does.
- `costs`: the memory and the time of one choice. It draws on `buffers` and `bandwidths`.
- `profile`: what is known of a model, from a `trace` of its passes and a look at its `blocks`.
- `building`: making a model without its memory, and sharding it.
- `recompute`: running a block again in the backward pass.
"""
