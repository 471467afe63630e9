"""Worker processes that do pure tasks in order. They know neither data sets nor positions.

`pool` starts them, and `worker` is their program. The work goes to them by `pickling`, and results
return by `batch_pickling`, both through `shared_memory`.
"""
