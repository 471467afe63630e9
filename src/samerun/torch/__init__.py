"""Exact training with PyTorch: the weights of a plain one-process loop, on any number of ranks."""

from samerun._compat import TORCH as _TORCH

_TORCH.check("samerun.torch")  # First, since an old release fails the imports below obscurely.

from samerun.torch._comm.init import init  # noqa: E402
from samerun.torch._comm.topology import world  # noqa: E402
from samerun.torch._planner.plan import plan_memory  # noqa: E402
from samerun.torch._predict import predict  # noqa: E402
from samerun.torch._replicas.replicas import Replicas  # noqa: E402
from samerun.torch._run import Run  # noqa: E402

__all__ = ["Replicas", "Run", "init", "plan_memory", "predict", "world"]
