"""Accelerate."""

from samerun.accelerate._prepared import *  # noqa
from samerun.accelerate._prepared import __all__  # noqa
