"""Exact training with PyTorch: the weights of a plain one-process loop, on any number of ranks."""

from samerun.torch._group import init, world
from samerun.torch._run import Run

__all__ = ["Run", "init", "world"]
