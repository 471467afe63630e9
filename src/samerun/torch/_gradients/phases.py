"""What one call of `Run.backward` trains, and under which seeds: its `optimizer=` and `phase=`.

The other parameters are not frozen, and autograd is not told to leave them out. Freezing changes
which kernels a forward pass picks, and `backward(inputs=...)` does not see into reentrant
checkpoints. So their gradients are computed as in plain PyTorch, and dropped without being sent.
"""

from __future__ import annotations

import functools
import hashlib

import torch

from samerun._errors import check_int, show
from samerun._order.seeds import derive
from samerun.torch._comm.communicator import Communicator
from samerun.torch._state.training_state import TrainingState, parameters_of


class Phase:
    def __init__(
        self,
        state: TrainingState,
        parameters: dict[str, torch.Tensor],
        optimizer: torch.optim.Optimizer | None,
        number: int,
    ) -> None:
        """`parameters` are all of `state.parameters()`."""
        self.number = check_int("phase", number, minimum=0)
        self.optimizer_name = _name_of(state, optimizer)
        self.parameters = _held_by(optimizer, parameters)
        """Those whose gradients the call may change."""
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        self.others: list[torch.Tensor] = []
        """Those whose gradients the call must leave as they are."""
        if optimizer is not None:
            # If all are frozen, the call makes sense only if its loss function unfreezes them.
            self.trainable = self.trainable or self.parameters
            held = set(map(id, self.parameters.values()))
            by_id = {id(p): p for p in state.all_parameters().values()}  # Some have two names.
            self.others = [p for key, p in by_id.items() if key not in held]

    def seed(self, seed: int) -> int:
        """Return what replaces a micro-batch's or a step's seed. The recipe is a stored format."""
        if self.number == 0:
            return seed
        return int.from_bytes(derive("phase", seed, self.number, size=4), "little")

    def trainable_digest(self) -> bytes:
        return _digest(tuple((name, p.shape, p.dtype) for name, p in self.trainable.items()))

    def drop_other_gradients(self) -> None:
        for parameter in self.others:
            parameter.grad = None


def parameters_to_clip(
    comm: Communicator, state: TrainingState, optimizer: torch.optim.Optimizer | None
) -> list[torch.Tensor]:
    """Return an optimizer's parameters, in the run's order. With one, all ranks must call it."""
    if optimizer is not None:
        names = comm.on_all("Run.clip_grad_norm(optimizer=)", lambda: _name_of(state, optimizer))
        if len(set(names)) > 1:
            raise ValueError(
                f"The ranks pass different optimizers to clip_grad_norm(): {show(names)}. Pass "
                "the same one on every rank."
            )
    return list(_held_by(optimizer, state.parameters()).values())


def _name_of(state: TrainingState, optimizer: object) -> str | None:
    if optimizer is None:
        return None
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer={show(optimizer)} is not a torch optimizer. Pass the object.")
    for name, known in state.optimizers():
        if known is optimizer:
            return name
    raise ValueError(
        f"optimizer= is a {type(optimizer).__name__} that this run does not know, so a checkpoint "
        "would lack its state. Pass it to Run() too, as optimizer= or in extras."
    )


def _held_by(
    optimizer: torch.optim.Optimizer | None, parameters: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    if optimizer is None:
        return parameters
    held = set(map(id, parameters_of(optimizer)))
    return {name: parameter for name, parameter in parameters.items() if id(parameter) in held}


@functools.lru_cache(maxsize=8)
def _digest(outline: tuple[object, ...]) -> bytes:
    return hashlib.sha256(repr(outline).encode()).digest()
