"""What the samples are, as opposed to the order in which a loader reads them.

`Dataset`, `Mix`, `Stream` and `read` are public facades. Each holds one value from `recipe`, which
also computes samples. `operations` turn recipes into other recipes or into files, and store their
results under a `cache_key`. `checks` watch the user's code for mistakes that would change a run.
"""
