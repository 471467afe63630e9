"""What the samples are, whatever order a loader reads them in.

The public classes each hold one value from `recipe`. `operations` turn recipes into other recipes
or into files, and store results under a `cache_key`. `checks` watch the user's code for mistakes.
"""
