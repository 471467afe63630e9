"""One replica's turn: its local steps, taken on the model itself, which is then put back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from samerun import _heartbeat
from samerun._errors import show
from samerun._loader.core import LoaderCore
from samerun._loader.step import Step
from samerun._samples.global_rng import seed_all
from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients import sums
from samerun.torch._gradients.backward import scale_gradients
from samerun.torch._gradients.loss_checks import LossChecks, LossFunction
from samerun.torch._gradients.side_effects import BufferReplay
from samerun.torch._replicas.options import Options, key
from samerun.torch._replicas.store import LocalState, Store
from samerun.torch._replicas.weights import Weights, as_tensors
from samerun.torch._state import finite
from samerun.torch._state.layout import Layout
from samerun.torch._state.settings import as_text
from samerun.torch._state.training_state import load_into, parameters_of
from samerun.torch._tensors import digests
from samerun.torch._tensors.plain import to_device
from samerun.torch._warnings import OnceWarner

MakeOptimizer = Callable[[list[Any]], Optimizer]

_MOST_LOADERS_WITH_WORKERS = 16


class LocalStep(NamedTuple):
    """What `before_update` is given."""

    name: str
    """The replica's."""
    number: int
    """That of its loader's step, which counts on from round to round."""
    optimizer: Optimizer
    """The local optimizer that is about to step."""


class Work(NamedTuple):
    """What the turns of one call of `train` share."""

    round: int
    weights: Weights
    loss_fn: LossFunction
    before_update: Callable[[LocalStep], object] | None


@dataclass
class Report:
    """All that the other ranks learn of a turn, besides the change of the parameters."""

    rows: int = 0
    loss: float = 0.0
    count: float = 0.0
    samples: str = ""  # a digest, as is `data`
    data: str = ""
    is_compiled: bool = False
    sums: sums.Sums = field(default_factory=dict)
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)


def add_sums(totals: sums.Sums, more: sums.Sums) -> None:
    for name, value in more.items():
        totals[name] = totals.get(name, 0) + (value.cpu() if torch.is_tensor(value) else value)


class Turns:
    def __init__(
        self,
        layout: Layout,
        options: Options,
        make_optimizer: MakeOptimizer,
        store: Store,
        warner: OnceWarner,
    ) -> None:
        self._state, self._options, self._store = layout.state, options, store
        self._make_optimizer, self._last_optimizer = make_optimizer, layout.state.optimizer
        self._device, self._warner = layout.state.device, warner
        self._checks = LossChecks(layout, warner, Communicator.alone())
        self.is_in_turn = False

    def take(
        self, work: Work, name: str, loader: LoaderCore, steps: int
    ) -> tuple[torch.Tensor, Report]:
        """Return the change x - y, flat and on the CPU."""
        weights, options, kept = work.weights, self._options, self._store.get(name)
        try:
            self.is_in_turn = True
            self._set_own_weights(weights, name, kept)
            seed_all(_seed(name, loader.cursor.committed))
            optimizer, settings = self._optimizer(weights, kept)
            report = self._train(work, name, loader, steps, optimizer)
            weights.check_the_rest()
            end, report.buffers = weights.flat(), weights.changes_of_buffers()
        finally:
            self.is_in_turn = False
            weights.undo()
            for parameter in weights.parameters:
                parameter.grad = None
            if len(options.names) > _MOST_LOADERS_WITH_WORKERS:
                loader.reader.close()
        kept = {}
        if options.keep_local_state:
            kept |= {"optimizer": optimizer.state_dict(), "settings": settings}
        if options.lost_share:
            missed = options.lost("down", name, work.round, len(end))
            kept |= {"round": work.round, "shapes": weights.shapes, "missed": end.cpu()[missed]}
        change = torch.sub(weights.start, end, out=end).cpu()
        if finite.not_finite({"": change, **report.buffers}):
            where = finite.not_finite(as_tensors(change, weights.shapes) | report.buffers)[0]
            raise ValueError(
                f"The change of the replica {name!r} in round {work.round} is not finite: that of "
                f"{where!r} holds NaN or infinity. It has not been applied. Look at that replica's "
                "data, lower the local learning rate, or clip in before_update=. A buffer that "
                "changes must start finite."
            )
        if kept:
            self._store.put(name, kept, change.nbytes)
        return change, report

    @contextlib.contextmanager
    def own_weights(self, name: str) -> Iterator[None]:
        """Give the model the replica's own weights, in the blocks where it missed the new ones."""
        weights = Weights(self._state, self._warner)
        try:
            self._set_own_weights(weights, name, self._store.get(name))
            yield
        finally:
            weights.undo()

    def _set_own_weights(self, weights: Weights, name: str, kept: LocalState) -> None:
        if "missed" not in kept:
            return
        if kept["shapes"] != weights.shapes:
            raise ValueError(
                "With lost_share=, the same parameters must be trained in every round, but others "
                f"are frozen than when {name!r} last trained. Start a new run for them."
            )
        own = weights.start.clone()
        missed = self._options.lost("down", name, kept["round"], len(own))
        own[missed] = kept["missed"].to(own.device)
        weights.set(own)

    def _optimizer(
        self, weights: Weights, kept: LocalState
    ) -> tuple[Optimizer, list[dict[str, str | None]]]:
        """Return the local optimizer, and its settings as `local_optimizer` has made them."""
        optimizer = self._make_optimizer(list(weights.parameters))
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"local_optimizer returned {show(optimizer)}. Return one torch optimizer. For a "
                "schedule, set the learning rate in train(..., before_update=)."
            )
        if optimizer is self._last_optimizer or optimizer is self._state.optimizer:
            raise ValueError(
                "local_optimizer returned an optimizer that exists already, whose state would pass "
                "from replica to replica. Make a new one in each call."
            )
        outer = {id(p) for _, each in self._state.optimizers() for p in parameters_of(each)}
        if any(p.requires_grad and id(p) not in outer for p in parameters_of(optimizer)):
            raise ValueError(
                "The local optimizer trains a parameter that optimizer= does not hold, so its "
                "change would be thrown away after each turn. Give both the model's parameters."
            )
        self._last_optimizer = optimizer
        if not self._options.keep_local_state:
            return optimizer, []
        made = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        settings = [{name: as_text(value) for name, value in group.items()} for group in made]
        if "optimizer" in kept:
            load_into(optimizer, kept["optimizer"])
            # A setting that `local_optimizer` now makes otherwise wins over the kept one.
            for number, group in enumerate(optimizer.param_groups):
                changed = settings[number].items() - kept["settings"][number].items()
                group.update({name: made[number][name] for name, _ in changed})
        return optimizer, settings

    def _train(
        self, work: Work, name: str, loader: LoaderCore, steps: int, optimizer: Optimizer
    ) -> Report:
        report, ids, data, losses = Report(), [], [], []
        for step in loader.steps(loader.cursor.committed + steps):
            _heartbeat.beat()
            # First: the user's function may edit a batch.
            data += [digests.of_value(micro.batch) for micro in step.micro_batches]
            outputs = self._backward(work, name, step, report.sums)
            report.count += self._divide_gradients(work.weights.parameters, outputs)
            if work.before_update is not None:
                work.before_update(LocalStep(name, step.number, optimizer))
            optimizer.step()
            torch.clear_autocast_cache()  # Around `train`, autocast would keep the old weights.
            if not report.rows:
                counts = [float(output.terms) for output in outputs]
                self._checks.warn_after_step(step.number, counts, self._checks.faults)
            report.rows += step.size
            losses += [output.total for output in outputs]
            ids.append(step.ids)
        for loss in losses:  # Only now, since reading one waits for a GPU.
            report.loss += float(loss)
        if not report.rows:
            raise ValueError(
                f"The replica {name!r} has no rows in round {work.round}, since its loader skips "
                "all those steps. Remove skip_steps=, or take the replica out."
            )
        report.samples = digests.of_value([name, np.concatenate(ids)])
        report.data, report.is_compiled = digests.of_value(data), bool(self._checks.is_compiled)
        return report

    def _divide_gradients(
        self, parameters: list[torch.Tensor], outputs: list[sums.Returned]
    ) -> float:
        """Divide them by the step's count, and return that."""
        count: sums.Count = outputs[0].terms if len(outputs) == 1 else 0
        if type(count) is int and count > 0:  # The usual case, in less time.
            value = float(count)
        else:
            results = [sums.result_of(0, output, "", rank=0) for output in outputs]
            count, value = sums.total_count(results, self._device)
        if gradients := _unshared_gradients(parameters):
            scale_gradients(gradients, 1.0 / count)
        elif any(output.terms for output in outputs):
            raise ValueError(
                "The loss function gave no parameter of model= a gradient. Call that model itself, "
                "and not a copy: train() puts each replica's weights into it."
            )
        return value

    def _backward(
        self, work: Work, name: str, step: Step, totals: sums.Sums
    ) -> list[sums.Returned]:
        """Leave the summed gradients on `.grad`, and the buffers as `Run.backward` does."""
        weights, micros, buffers = work.weights, step.micro_batches, None
        outputs: list[sums.Returned] = []
        if weights.buffers and len(micros) > 1:
            buffers = BufferReplay(weights.modules, kept=[micros[0].index])
        for parameter in weights.parameters:
            parameter.grad = None
        for micro in micros:
            if outputs:
                _unshared_gradients(weights.parameters)
            seed_all(_seed(name, micro.seed))
            returned = work.loss_fn(to_device(micro.batch, self._device))
            total, count, extra = sums.checked(returned, len(micro.ids))
            if self._checks.is_compiled is None:
                self._checks.inspect_first_loss(total)
                self._checks.note_summed_loss(total)
            if total.requires_grad or count != 0:
                total.backward()  # type: ignore[no-untyped-call]
            outputs.append(sums.Returned(total.detach(), count, {}))
            add_sums(totals, extra)
            if buffers:
                buffers.end_pass(micro.index)
        if buffers:
            buffers.replay([buffers.effects()])
        return outputs


def _unshared_gradients(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Autograd can hand two parameters views of one tensor, and changing one would change both."""
    gradients = [gradient for p in parameters if (gradient := p.grad) is not None]
    if len({gradient.untyped_storage().data_ptr() for gradient in gradients}) == len(gradients):
        return gradients
    for parameter in parameters:
        parameter.grad = None if parameter.grad is None else parameter.grad.clone()
    return [p.grad for p in parameters if p.grad is not None]


def _seed(name: str, seed: int) -> int:
    return int.from_bytes(key("seed", name, seed)[:4], "little")
