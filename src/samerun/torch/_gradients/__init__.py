"""`Run.backward`: the gradient of a step, with the same bits on any number of ranks.

- `backward`: one step from start to end. It picks the reducers and the summation.
- `phases`: which parameters a call trains, and under which seeds.
- `passes`: a rank's micro-batches, round by round. `global_loss`: a loss over the whole batch.
- `sums`: what a loss function returns, added up. `portable`: tensors inside messages.
- `buckets`, `fsdp_sum`: the reducers, without and with FSDP. `reducer` has their base class.
- `summation`: the order of the additions. `exchange`: moving gradients between ranks.
- `side_effects`: replaying BatchNorm's and spectral norm's updates, and refusing other changes.
- `idle_ranks`: dummy passes by which idle ranks join FSDP's collectives.
- `loss_checks`, `compiling`: warnings of faulty loss functions, and static shapes when compiling.
"""
