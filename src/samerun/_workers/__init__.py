"""Worker processes that run pure tasks in order. They know nothing of data sets or loaders.

`pool` starts them, and `worker` is their program. The work goes to them by `pickling`, and results
return by `batch_pickling`, both through `shared_memory`.
"""
