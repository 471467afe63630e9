"""Data sets: they define the samples, and a loader decides the order.

`Dataset`, `Mix` and `Stream` wrap objects from `recipe`. `operations` turn recipes into other
recipes or files, and store results under a `cache_key`. `checks` find mistakes in the user's code.
"""
