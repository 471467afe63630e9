"""Warnings about a loss function that runs, but is probably wrong or not reproducible.

The checks never call the loss function again. They inspect the RNG states, the process groups'
counts of collectives, and the function's autograd graph, count and gradient.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samerun._compat.torch import core, distributed
from samerun._samples.global_rng import loaded_generators
from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients import compiling
from samerun.torch._state import finite
from samerun.torch._state.layout import Layout
from samerun.torch._warnings import OnceWarner

LossFunction = Callable[[Any], object]

# Faults that only some ranks may detect. The ranks exchange them, so that all ranks warn.
_REPEATED = "repeated random numbers"  # Two calls of `backward` in one step used the same ones.
_DIVIDED_MEAN = "divided mean"  # The loss function returned a mean, and a count to divide it by.


class _RngSnapshot(NamedTuple):
    """The last seed, and for each global generator a value that changes whenever it is used."""

    seed: int
    generators: list[object]


class LossChecks:
    def __init__(self, layout: Layout, warner: OnceWarner, writers: Communicator) -> None:
        """The `writers` of checkpoints may run collectives while the loss function runs."""
        self._layout, self._state, self._topology = layout, layout.state, layout.topology
        self._warner, self._device = warner, layout.state.device
        self._writers_group = writers.group_for(torch.device("cpu"))
        self._known_groups: list[dist.ProcessGroup] = []
        self._counters: list[Callable[[], int]] = []  # Each counts a watched group's collectives.
        self._own_collectives, self._is_in_loss = 0, False
        self._step: int | None = None
        self._calls_twice = False  # Whether any step has had two calls of `Run.backward`.
        # The RNGs after each micro-batch's loss, in this step's earlier calls and in this call.
        self._earlier_calls: list[dict[int, _RngSnapshot]] = []
        self._this_call: dict[int, _RngSnapshot] = {}
        self._after_last_call: _RngSnapshot | None = None
        self._before_last_call: _RngSnapshot | None = None  # None for a step's first call.
        self._recompilations = compiling.Recompilations()
        self._search: tuple[int, str, Callable[[], list[str]]] | None = None  # for NaN
        self.faults: set[str] = set()
        """The faults that this rank has detected in the current call of `Run.backward`."""
        self.is_compiled: bool | None = None
        """Whether this rank's first loss came through `torch.compile`."""

    @contextlib.contextmanager
    def watch_backward(self, step: int) -> Iterator[None]:
        """Wrap one call of `Run.backward`."""
        if self._step is None:
            self._check_hooks()
        self._check_random_numbers_between_calls(step)
        self._after_last_call = None  # So that a call which fails leaves no older one.
        self._calls_twice |= step == self._step
        if step != self._step or _REPEATED in self._warner.given:
            self._step, self._earlier_calls = step, []
        self._this_call, self.faults = {}, set()
        self._watch_groups()
        with contextlib.ExitStack() as stack:
            for group in self._layout.fsdp_groups:
                stack.enter_context(group.around_all_gather(self.run_own_collective))
            yield
        self._earlier_calls.append(self._this_call)

    def call_loss(self, loss_fn: LossFunction, batch: object, index: int) -> object:
        """Return `loss_fn(batch)` for the micro-batch of that index, whose seed has been set."""
        earlier = [call[index] for call in self._earlier_calls if index in call]
        seeded = self._rng_snapshot() if earlier else None
        collectives, graphs = self._collectives(), core.compiled_graph_count()
        self._is_in_loss = True
        try:
            result = loss_fn(batch)
        finally:
            self._is_in_loss = False
        self._check_collectives(collectives, "The loss function")
        if core.compiled_graph_count() != graphs:
            self._recompilations.note(self._step, batch)
        self._this_call[index] = now = self._rng_snapshot()
        if seeded is not None and any(_both_used(seeded, then, now) for then in earlier):
            self.faults.add(_REPEATED)
        return result

    def is_in_loss(self) -> bool:
        return self._is_in_loss

    def note_summed_loss(self, loss: torch.Tensor) -> None:
        # A bare mean has been multiplied by its rows by now, so a mean here came with a count.
        if core.is_mean(loss):
            self.faults.add(_DIVIDED_MEAN)

    def call_backward(
        self, roots: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor] | None = None
    ) -> None:
        collectives = self._collectives()
        torch.autograd.backward(roots, gradients)
        if not self._layout.has_collective_passes:  # A sharded backward has collectives anyway.
            self._check_collectives(collectives, "A gradient hook or a custom backward function")

    def _check_collectives(self, before: int, culprit: str) -> None:
        if self._collectives() != before:
            # This rank warns at once: if another rank is idle, the step is about to hang.
            self._warner.warn(
                "collectives",
                f"{culprit} calls a collective, such as all_gather or all_reduce, across "
                "data-parallel ranks. The number of ranks decides which micro-batches meet there, "
                "so the weights depend on it, and a step that leaves a rank idle can hang. For a "
                "loss over the whole batch, pass global_loss= to backward(). For metrics, return a "
                "dict of sums as the loss function's third value, and read run.sums.",
            )

    def _check_random_numbers_between_calls(self, step: int) -> None:
        if self._after_last_call is None:
            return
        now, earlier = self._rng_snapshot(), self._before_last_call
        self._before_last_call = now if step == self._step else None
        if earlier is not None and _both_used(self._after_last_call, earlier, now):
            self._warner.warn(
                "random numbers between calls",
                f"The loop draws random numbers after two calls of backward() in step {self._step}"
                ", and gets the same ones: each call ends by seeding the generators with step.seed"
                " or its phase's seed. Give each call its own phase, as with phase=1.",
            )

    def inspect_first_loss(self, loss: torch.Tensor) -> None:
        """Look once for dynamic shapes in the graph."""
        if self.is_compiled is not None:
            return
        nodes = list(core.compiled_nodes(loss))
        self.is_compiled = bool(nodes)
        if any(map(core.has_dynamic_shapes, nodes)):
            self._warner.warn(
                "dynamic shapes",
                "The loss comes from torch.compile with dynamic shapes. Those kernels are tuned "
                "for the first shape that a process sees, so with micro-batches of several shapes "
                "the bits can change with the number of ranks and with a resume. Compile with "
                "dynamic=False, and pad the batches to a few lengths.",
            )

    def _check_hooks(self) -> None:
        """Call outside a pass: listing the parameters frees those that FSDP has gathered."""
        for name, parameter in self._state.parameters().items():
            if not all(map(_is_ours, core.post_accumulate_grad_hooks(parameter))):
                self._warner.warn(
                    "hooks",
                    f"The parameter {name!r} has a post-accumulate-grad hook. What it finds in "
                    ".grad depends on the number of ranks, and so do the weights if it changes "
                    "anything. Do its work after backward() returns, on the whole gradient.",
                )

    def warn_after_step(self, step: int, counts: list[float], faults: set[str]) -> None:
        """Call with all ranks' counts and faults, after seeding with `step.seed`."""
        self._after_last_call = self._rng_snapshot() if self._calls_twice else None
        if fractions := [count for count in counts if count % 1]:
            self._warner.warn(
                "count",
                f"The loss function's count is {fractions[0]:g} in step {step}, which is not a "
                "whole number. The second value that it returns divides the loss and the gradient, "
                "so it must be the number of terms in a summed loss, and not a metric such as "
                "accuracy. If it is a sum of weights, all is well and you can filter this warning.",
            )
        elif _DIVIDED_MEAN in faults and max(counts) > 1:
            self._warner.warn(
                "count",
                f"The loss function returns a mean and the count {max(counts):g} in step {step}. "
                "The count divides the loss and the gradient, so they are averaged twice. Return "
                'the mean alone, or a sum (reduction="sum") and the number of terms in it. If the '
                "mean is only over each term's own values, you can filter this warning.",
            )
        if _REPEATED in faults:
            self._warner.warn(
                _REPEATED,
                f"Two calls of backward() in step {step} both draw random numbers, such as noise "
                "or dropout, and get the same ones: each call starts from the micro-batch's seed. "
                "If they should differ, give each call its own phase, as with phase=1.",
            )

    def check_gradients(
        self, step: int, call: str, gradients: Mapping[str, torch.Tensor | None]
    ) -> None:
        """Warn on every rank of NaN or infinity in a gradient, now or in `finish_check`."""
        self.finish_check()
        if finite.TOPIC not in self._warner.given:
            present = {name: each for name, each in gradients.items() if each is not None}
            self._search = step, call, finite.start_search(present)
            if self._device.type != "cuda" or self._layout.has_collective_passes:
                self.finish_check()

    def finish_check(self) -> None:
        """Wait for the GPU's answer to `check_gradients`. Call it when the GPU has other work."""
        if self._search is None:
            return
        (step, call, found), self._search = self._search, None
        if (names := found()) and finite.is_left_to_a_scaler(self._state):
            names = []
        if (name := self._layout.agree_on_name(call, names)) is not None:
            self._warner.warn(
                finite.TOPIC,
                f"The gradient is not finite in step {step}: that of {name!r} holds NaN or "
                "infinity, which an optimizer step puts into the weights. The last finite "
                "checkpoint will be kept. Look at that step's batch and learning rate; a "
                "GradScaler that skips such steps belongs in extras.",
            )

    def _rng_snapshot(self) -> _RngSnapshot:
        marks = [generator.mark() for generator in loaded_generators()]
        if self._device.type != "cpu":
            state = torch.get_device_module(self._device).get_rng_state(self._device)
            marks.append(state.numpy().tobytes())
        return _RngSnapshot(torch.initial_seed(), marks)

    def _watch_groups(self) -> None:
        """Watch every group that spans data-parallel ranks, except the checkpoint writers'."""
        groups = distributed.process_groups()
        if groups != self._known_groups:
            counters = map(distributed.collective_counters, filter(self._spans_dp_ranks, groups))
            self._counters = [count for each in counters for count in each]
            self._known_groups = groups

    def _spans_dp_ranks(self, group: dist.ProcessGroup) -> bool:
        if group is self._writers_group:
            return False
        if self._topology.tp_size == 1 and group.size() == self._topology.comm.size:
            return "tp" not in self._topology.groups
        coordinates = self._topology.coordinates
        return len({coordinates[rank].dp for rank in dist.get_process_group_ranks(group)}) > 1

    def _collectives(self) -> int:
        """Return how many collectives the user's code has started so far."""
        return sum([count() for count in self._counters]) - self._own_collectives

    def run_own_collective(
        self, start: Callable[..., None], *args: object, **kwargs: object
    ) -> None:
        """Start a collective of samerun or of FSDP, which must not count as the user's."""
        before = self._collectives()
        start(*args, **kwargs)
        self._own_collectives += self._collectives() - before


def _both_used(seeded: _RngSnapshot, first: _RngSnapshot, second: _RngSnapshot) -> bool:
    """Say whether two calls, both starting at `seeded`, drew the same numbers from a generator."""
    marks = zip(seeded.generators, first.generators, second.generators, strict=True)
    has_moved_in_both = any(start not in (one, other) for start, one, other in marks)
    return first.seed == second.seed and has_moved_in_both


def _is_ours(hook: object) -> bool:
    function = getattr(hook, "func", hook)  # Look inside a partial.
    return str(getattr(function, "__module__", "")).startswith("samerun.")
