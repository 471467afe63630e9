"""What a run does with tensors, whichever model they belong to.

- `serialize`: a state as a pickled structure and named tensors, and broadcasting those.
- `shards`: where a DTensor's shards lie. `gathering`: joining them on one rank.
- `digests`: the hashes that journals store.
- `gpu`: reading values without holding a GPU up.
- `plain`: testing, moving and overwriting ordinary tensors.
"""
