"""Giving a worker's modules the values that they have in the training process.

A script that sets `config.SIZE = 224` expects its transforms to see that, as they do with no
workers. A fresh import would quietly give them the default. So each variable and class attribute is
pickled on its own, and replaces the worker's if it differs. The cost is one copy of those values,
for all workers together.

These are heuristics, which released programs rely on: keep them, but add none. The rest of samerun
imports only `transfer`.
"""
