"""From a range of steps to their batches. Nothing here has a position.

`methods` picks a `step_reader` or a faster subclass. Their unit of work is a `task`. `bad_rows` is
`on_error="skip"`, `staleness` checks the workers, and `prefetch` fills the disk cache.
"""
