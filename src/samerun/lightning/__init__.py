"""PyTorch Lightning: loaders as a data module, and a strategy that gives the same weights."""

from samerun.lightning._data import DataModule
from samerun.lightning._strategy import Strategy

__all__ = ["DataModule", "Strategy"]
