"""The same training run on any number of workers.

Importing this package loads no framework and starts nothing. PyTorch's part is `samerun.torch`.
"""

from samerun._audit import audit
from samerun._dataset.dataset import Dataset, concat, tokens
from samerun._dataset.mix import Mix
from samerun._dataset.read import read
from samerun._dataset.stream import Stream
from samerun._errors import ResumeError, SampleError
from samerun._loader.loader import Loader
from samerun._loader.step import MicroBatch, Step
from samerun._samples.draws import rng
from samerun._samples.generators import seed_all
from samerun._world import World

__version__ = "0.1.0"

__all__ = [
    "Dataset",
    "Loader",
    "MicroBatch",
    "Mix",
    "ResumeError",
    "SampleError",
    "Step",
    "Stream",
    "World",
    "audit",
    "concat",
    "read",
    "rng",
    "seed_all",
    "tokens",
]
