"""`Run.backward`: the gradient of a step, with the same bits on any number of ranks.

- `backward`: one step from start to end. `micro_batches` runs the loss function for it.
- `reducer`: the protocols for summing gradients. `choose` picks among these reducers:
  `single_rank` and `buckets`, both built on the hooks of `capture`, and `fsdp_sum`.
- `ordered_sum`: the exchange and the accumulator that reducers use, for a sum from left to right.
- `batchnorm`, `side_effects`: what a forward pass may change in the model, and what it may not.
- `idle_ranks`: spare micro-batches that keep the ranks in step under FSDP.
- `loss_checks`, `compiling`: warnings of faulty loss functions, and taming `torch.compile`.
"""
