"""The Hugging Face `Trainer`, taking loaders where it takes data sets."""

from samerun._compat import TRANSFORMERS

TRANSFORMERS.load("samerun.transformers")  # First, since it names the extra if that is missing.

from samerun.transformers._trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
