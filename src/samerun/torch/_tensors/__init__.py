"""What a run does with tensors, whichever model they belong to.

- `broadcast`: giving every rank the tensors of rank 0.
- `serialize`: a state as a pickled structure and named tensors.
- `shards`: where a DTensor's shards lie, and gathering them.
- `digests`: the hashes that journals store.
- `plain`: testing, moving and overwriting ordinary tensors.
"""
