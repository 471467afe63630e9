"""From a range of steps to their batches. Nothing here has a position.

- `step_reader` is the entry. It picks one read method, and builds each `Step`.
- `methods` has the general read methods, and `direct` those for data that runs no user code.
- `task` is the unit of work of the general methods, and `bad_rows` is `on_error="skip"`.
- `staleness` warns when workers disagree with the training process.
- `prefetch` fills the disk cache ahead of a loop, and `cache_room` checks that an order fits in it.
"""
