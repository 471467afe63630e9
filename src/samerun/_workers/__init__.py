"""Worker processes that do pure tasks in order. They know neither data sets nor positions.

`pool` starts them, `worker` is their program, and `messages` is what the two exchange through
`shared_memory`. The work goes to them by `pickling`, and results return by `batch_pickling`.
"""
