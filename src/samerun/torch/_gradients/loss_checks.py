"""Warnings of a loss function that trains, but not as its author meant or not exactly.

These checks look at what the function leaves behind: the generators' states, the process groups'
counts of collectives, its autograd graph, its count and its gradient. They never run it again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samerun._compat import torch as compat
from samerun._samples.global_rng import loaded_generators
from samerun.torch._comm.communicator import Ranks
from samerun.torch._comm.topology import Topology
from samerun.torch._gradients import compiling
from samerun.torch._state import finite
from samerun.torch._state.training_state import TrainingState
from samerun.torch._warnings import OnceWarner


class _Marks(NamedTuple):
    """The last seed, and for each global generator a value that changes with every draw."""

    seed: int
    generators: list[object]


class LossChecks:
    def __init__(
        self, state: TrainingState, topology: Topology, warner: OnceWarner, writers: Ranks
    ) -> None:
        """The `writers` of checkpoints talk among themselves while the loss function runs."""
        self._writers_group = writers.group_for(torch.device("cpu"))
        self._state, self._topology, self._warner = state, topology, warner
        self._device = state.device
        self._fsdp = compat.fsdp_groups(state.modules().values())
        self._counters: dict[dist.ProcessGroup, list[Callable[[], int]]] = {}
        self._watched: list[Callable[[], int]] = []
        self._own_collectives = 0
        self._step: int | None = None
        self._earlier_calls: list[dict[int, _Marks]] = []  # in this step, by micro-batch
        self._this_call: dict[int, _Marks] = {}
        self._calls_twice = False  # in some step
        self._seeded: _Marks | None = None
        self._between_calls: _Marks | None = None
        self._recompilations = compiling.Recompilations()
        self.repeats_draws = False
        """Whether this call has drawn the same random numbers as an earlier one of its step."""
        self.divides_a_mean = False
        """Whether this call's loss function has returned a mean, and a count to divide it by."""
        self.is_compiled: bool | None = None
        """Whether this rank's first loss came through `torch.compile`."""

    @contextlib.contextmanager
    def backward(self, step: int) -> Iterator[None]:
        """Wrap one call of `Run.backward`."""
        self._check_draws_between_calls(step)
        self._calls_twice |= step == self._step
        if step != self._step or "draws" in self._warner.given:
            self._step, self._earlier_calls = step, []
        self._this_call, self.repeats_draws, self.divides_a_mean = {}, False, False
        self._watch_groups()
        with compat.around_fsdp_gathers(self._fsdp, self.call_own_collective):
            yield
        self._earlier_calls.append(self._this_call)

    def call(self, loss_fn: Callable[[Any], Any], batch: Any, index: int) -> Any:
        """Return `loss_fn(batch)` for the micro-batch of that index, whose seed has been set."""
        earlier = [call[index] for call in self._earlier_calls if index in call]
        seeded = self._marks() if earlier else None
        collectives, graphs = self._collectives(), compat.compiled_graphs()
        result = loss_fn(batch)
        self._check_collectives(collectives, "The loss function")
        if compat.compiled_graphs() != graphs:
            self._recompilations.note(self._step, batch)
        self._this_call[index] = now = self._marks()
        if seeded is not None:
            self.repeats_draws |= any(_both_drew(seeded, then, now) for then in earlier)
        return result

    def call_backward(self, loss: torch.Tensor) -> None:
        self.divides_a_mean |= compat.is_mean(loss)  # A bare mean has been multiplied by its rows.
        collectives = self._collectives()
        loss.backward()  # type: ignore[no-untyped-call]
        if not self._state.is_sharded:  # There, the gradients' own are not told from the user's.
            self._check_collectives(collectives, "A gradient hook or a custom backward function")

    def _check_collectives(self, before: int, culprit: str) -> None:
        if self._collectives() != before:
            # At once, and by this rank alone: with an idle rank, a hang comes next.
            self._warner.warn(
                "collectives",
                f"{culprit} calls a collective, such as all_gather or all_reduce, across "
                "data-parallel ranks. The number of ranks decides which micro-batches meet there, "
                "so the weights depend on it, and a step that leaves a rank idle can hang. Compute "
                "the loss from its micro-batch alone, and reduce metrics after backward() returns.",
            )

    def note_step_seed(self) -> None:
        """Call when `backward` has seeded the generators for the rest of the loop's body."""
        self._seeded = self._marks() if self._calls_twice else None

    def _check_draws_between_calls(self, step: int) -> None:
        if self._seeded is None:
            return
        now, earlier = self._marks(), self._between_calls
        self._between_calls = now if step == self._step else None
        if earlier is not None and _both_drew(self._seeded, earlier, now):
            self._warner.warn(
                "draws between calls",
                f"The loop draws random numbers after two calls of backward() in step {self._step}"
                ", and gets the same ones: each call ends by seeding the generators with step.seed"
                ". Follow the first call with samerun.seed_all(step.seed + 1).",
            )

    def inspect_first_loss(self, loss: torch.Tensor) -> None:
        if self.is_compiled is not None:
            return
        nodes = list(compiling.compiled_nodes(loss))
        self.is_compiled = bool(nodes)
        if any(map(compat.has_dynamic_shapes, nodes)):
            self._warner.warn(
                "dynamic shapes",
                "The loss comes from torch.compile with dynamic shapes. Those kernels are tuned "
                "for the first shape that a process sees, so with micro-batches of several shapes "
                "the bits can change with the number of ranks and with a resume. Compile with "
                "dynamic=False, and pad the batches to a few lengths.",
            )
        for name, parameter in self._state.parameters().items():
            if not all(map(_is_ours, compat.accumulation_hooks(parameter))):
                self._warner.warn(
                    "hooks",
                    f"The parameter {name!r} has a post-accumulate-grad hook. What it finds in "
                    ".grad depends on the number of ranks, and so do the weights if it changes "
                    "anything. Do its work after backward() returns, on the whole gradient.",
                )

    def warn_of_repeated_draws(self, step: int) -> None:
        self._warner.warn(
            "draws",
            f"Two calls of backward() in step {step} both draw random numbers, such as noise or "
            "dropout, and get the same ones: each call starts from the micro-batch's seed. If they "
            "should differ, begin the second loss function with "
            "samerun.seed_all(torch.initial_seed() + 1).",
        )

    def check_counts(self, step: int, counts: list[float], *, divide_a_mean: bool) -> None:
        if (count := next((each for each in counts if each % 1), None)) is not None:
            self._warner.warn(
                "count",
                f"The loss function's count is {count:g} in step {step}, which is not a whole "
                "number. The second value that it returns divides the loss and the gradient, so it "
                "must be the number of terms in a summed loss, and not a metric such as accuracy. "
                "If it is a sum of weights, all is well and you can filter this warning.",
            )
        elif divide_a_mean and max(counts) > 1:
            self._warner.warn(
                "count",
                f"The loss function returns a mean and the count {max(counts):g} in step {step}. "
                "The count divides the loss and the gradient, so they are averaged twice. Return "
                'the mean alone, or a sum (reduction="sum") and the number of terms in it. If the '
                "mean is only over each term's own values, you can filter this warning.",
            )

    def check_gradient(self, step: int, call: str, parts: list[torch.Tensor]) -> None:
        """Warn on every rank of NaN or infinity in the gradient, of which these are local parts."""
        if finite.TOPIC in self._warner.given:
            return
        names = []
        if not finite.look_finite(parts) and not finite.is_left_to_a_scaler(self._state):
            parameters = self._state.parameters().items()
            names = finite.not_finite({n: p.grad for n, p in parameters if p.grad is not None})
        if self._state.is_sharded:
            names = max(self._topology.ranks.gather(call, names[:1]))
        if names:
            self._warner.warn(
                finite.TOPIC,
                f"The gradient is not finite in step {step}: that of {names[0]!r} holds NaN or "
                "infinity, which an optimizer step puts into the weights. The last finite "
                "checkpoint will be kept. Look at that step's batch and learning rate; a "
                "GradScaler that skips such steps belongs in extras.",
            )

    def _marks(self) -> _Marks:
        marks = [generator.mark() for generator in loaded_generators()]
        if self._device.type != "cpu":
            state = torch.get_device_module(self._device).get_rng_state(self._device)
            marks.append(state.numpy().tobytes())
        return _Marks(torch.initial_seed(), marks)

    def _watch_groups(self) -> None:
        """Watch every group that joins shares of the data, apart from samerun's own."""
        groups = compat.process_groups()
        if groups != list(self._counters):
            self._counters = {
                group: compat.collective_counters(group) if self._joins_shares(group) else []
                for group in groups
            }
            self._watched = [each for counters in self._counters.values() for each in counters]

    def _joins_shares(self, group: dist.ProcessGroup) -> bool:
        if group is self._writers_group:
            return False
        if self._topology.tp_size == 1 and group.size() == self._topology.ranks.size:
            return "tp" not in self._topology.groups
        places = self._topology.places
        return len({places[rank].dp for rank in dist.get_process_group_ranks(group)}) > 1

    def _collectives(self) -> int:
        return sum([count() for count in self._watched]) - self._own_collectives

    def call_own_collective(self, start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Run one of samerun's or FSDP's, which is no fault."""
        before = self._collectives()
        start(*args, **kwargs)
        self._own_collectives += self._collectives() - before


def _both_drew(seeded: _Marks, first: _Marks, second: _Marks) -> bool:
    """Say whether two calls that began at `seeded` have drawn from one generator with one seed."""
    marks = zip(seeded.generators, first.generators, second.generators, strict=True)
    return first.seed == second.seed and any(start not in ends for start, *ends in marks)


def _is_ours(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("samerun.")
