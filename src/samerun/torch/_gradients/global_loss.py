"""`global_loss=`: a loss over the whole batch, for the memory of one micro-batch's graph.

1. Each rank encodes its micro-batches, and keeps only the outputs. The ranks exchange them.
2. Every rank computes the loss from all rows, and its gradient with respect to those rows.
3. Each rank encodes its micro-batches again, and backpropagates their rows' gradient. These are the
   usual passes, so the reducers add them in order.

This is GradCache (Gao et al., 2021). It costs one more forward pass, and the loss on every rank.
The first pass builds a graph too, and drops it at once: under `no_grad`, layers such as attention
pick other kernels. So both passes give the same bits, and an encoder for which they do not is
refused.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from samerun._errors import show
from samerun._loader.step import MicroBatch
from samerun.torch._gradients import compiling, sums
from samerun.torch._gradients.fsdp_sum import keeping_own_shards
from samerun.torch._gradients.idle_ranks import fresh_copy, padded_with_spares
from samerun.torch._gradients.loss_checks import LossFunction
from samerun.torch._gradients.passes import Call
from samerun.torch._gradients.portable import PortableTensor, is_dense
from samerun.torch._gradients.reducer import require_dense
from samerun.torch._tensors.plain import as_bytes
from samerun.torch._tensors.shards import full_tensor, local

GlobalLossFunction = Callable[..., object]

_Encoded = list[tuple[PortableTensor, bool]]  # Each output, and whether it requires a gradient.


class GlobalLoss:
    """One call's work. All ranks call `prepare`, then `one_pass` in the rounds, then `finish`."""

    def __init__(self, call: Call, encode: LossFunction, fn: GlobalLossFunction) -> None:
        self._call, self._encode, self._fn = call, encode, fn
        self._first_outputs: dict[int, list[torch.Tensor]] = {}  # Of this rank's micro-batches.
        self._rows: dict[int, slice] = {}  # Of each micro-batch in the global batch.
        self._row_gradients: list[torch.Tensor | None] = []  # For each output.
        self._own_gradients: list[tuple[torch.Tensor, torch.Tensor]] = []  # With their parameters.
        self._repeated: list[torch.Tensor] = []  # Whether each output had the same bits again.
        self._index = call.micro_batch_count  # The function counts as one more, last pass.
        self._result = sums.MicroBatchResult(self._index, 0.0, 0, None, "", {})

    def prepare(self) -> None:
        """Compute the loss, and the gradients of the rows and of the function's own parameters."""
        layout, name = self._call.layout, self._call.name
        by_rank = layout.run_model(f"{name} (encoding)", self._encode_own)
        encoded = dict(sorted(item for theirs in by_rank for item in theirs.items()))
        if not encoded:
            return
        losses = layout.run_model(f"{name} (global_loss)", lambda: self._differentiate(encoded))
        if len(set(map(repr, losses))) > 1:
            raise ValueError(
                f"global_loss gives the ranks different losses for the same rows: {show(losses)}. "
                "It gets the whole batch on every rank, so it must not use the rank, or a "
                "generator of its own. The ranks also need the same kind of device."
            )

    def one_pass(self, micro: MicroBatch, is_spare: bool) -> sums.Returned:
        outputs, rows = self._outputs_of(micro), self._rows[micro.index]
        if not is_spare:
            pairs = zip(self._first_outputs.pop(micro.index), outputs, strict=False)
            self._repeated += [_has_same_bits(first, again) for first, again in pairs]
        roots, gradients = [], []
        for output, gradient in zip(outputs, self._row_gradients, strict=True):
            if output.requires_grad and gradient is not None:
                roots.append(output)
                gradients.append(gradient[rows].clone())  # A hook may edit it in place.
        if roots:
            self._call.checks.inspect_first_loss(roots[0])
            self._call.checks.call_backward(roots, gradients)
        return sums.Returned(torch.zeros(()), len(micro.ids), {})

    def check_repeated(self) -> None:
        """Call after this rank's last pass, since it synchronizes the GPU."""
        if not all(self._repeated):
            raise ValueError(
                "With global_loss=, each micro-batch is encoded twice, and the second time gave "
                "other outputs, so the gradient would be wrong. Take random numbers from torch's, "
                "NumPy's or Python's global generator, and change no state while encoding."
            )

    def finish(self) -> sums.MicroBatchResult:
        """Add the gradients of the function's own parameters to the micro-batches' sum.

        Return the loss, with a count of 1, or of 0 if all the step's rows were skipped.
        """
        for parameter, gradient in self._own_gradients:
            if parameter.grad is None:
                parameter.grad = gradient
            else:
                local(parameter.grad).add_(local(gradient))
        return self._result

    def _encode_own(self) -> dict[int, _Encoded]:
        call, needs_gradient = self._call, {}
        for number, micro in enumerate(padded_with_spares(call.layout, call.name, call.step)):
            with compiling.one_kernel_for_each_shape():
                outputs = self._outputs_of(fresh_copy(micro))
            if number < len(call.step.micro_batches):
                self._first_outputs[micro.index] = [each.detach() for each in outputs]
                needs_gradient[micro.index] = [each.requires_grad for each in outputs]
            del outputs  # Frees the graph before the next one is built.
            call.buffers.undo()
        return {
            index: list(zip(map(PortableTensor.of, outputs), needs_gradient[index], strict=True))
            for index, outputs in self._first_outputs.items()
        }

    def _outputs_of(self, micro: MicroBatch) -> list[torch.Tensor]:
        returned = self._call.forward(self._encode, micro)
        values = returned if isinstance(returned, tuple | list) else [returned]
        outputs = [full_tensor(value).clone() for value in values if is_dense(value)]
        if not outputs or len(outputs) != len(values):
            raise TypeError(
                f"With global_loss=, the function that encodes returned {show(returned)}. Return "
                "a dense tensor or a tuple of them, each with a row for each sample."
            )
        for number, output in enumerate(outputs):
            if output.shape[:1] != (len(micro.ids),):
                raise ValueError(
                    f"With global_loss=, output {number} has the shape {tuple(output.shape)} for "
                    f"{len(micro.ids)} samples. Return a row for each sample. Return two views as "
                    "two tensors, and use a parameter such as a temperature in global_loss itself."
                )
        if micro.mask.all():
            return outputs
        # Padding repeats a sample, which would then be a negative of itself.
        return [output[torch.tensor(micro.mask, device=output.device)] for output in outputs]

    def _differentiate(self, encoded: dict[int, _Encoded]) -> float:
        call = self._call
        arguments = _joined(list(encoded.values()), call.device)
        sizes = [outputs[0][0].shape[0] for outputs in encoded.values()]
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        self._rows = dict(zip(encoded, itertools.starmap(slice, bounds), strict=True))
        with keeping_own_shards(call.layout), compiling.one_kernel_for_each_shape():
            # Copies, so that the function may edit its arguments in place, as in the plain loop.
            copies = [argument.clone() for argument in arguments]
            returned = call.seeded(
                lambda rows: self._fn(*rows), copies, call.step.seed, self._index
            )
            loss, extra = _loss_and_sums(returned)
            call.checks.call_backward([loss])
        self._row_gradients = [argument.grad for argument in arguments]
        call.phase.drop_other_gradients()
        self._own_gradients = _take_gradients(call.phase.trainable)
        call.buffers.end_pass(self._index)
        self._result = self._result._replace(
            loss=float(full_tensor(loss.detach())), terms=1, sums=extra
        )
        return self._result.loss


def _take_gradients(
    parameters: Mapping[str, torch.Tensor],
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Clear the parameters' gradients. Return copies, as autograd can give two of them one."""
    taken = []
    for name, parameter in parameters.items():
        if (gradient := parameter.grad) is not None:
            require_dense(name, gradient)
            taken.append((parameter, gradient.clone()))
            parameter.grad = None
    return taken


def _joined(micro_batches: Sequence[_Encoded], device: torch.device) -> list[torch.Tensor]:
    """Concatenate each output's rows into a leaf tensor."""
    outlines = [[(each.dtype, each.shape[1:]) for each, _ in outputs] for outputs in micro_batches]
    if odd := next((outline for outline in outlines if outline != outlines[0]), None):
        raise ValueError(
            f"With global_loss=, one micro-batch is encoded as rows of {outlines[0]} and another "
            f"as rows of {odd}, so they cannot be joined. Pool or pad them to one shape."
        )
    joined = []
    for column in zip(*micro_batches, strict=True):
        rows = torch.cat([each.on_cpu() for each, _ in column])
        rows = rows if column[0][0].is_cpu else rows.to(device)
        joined.append(rows.requires_grad_(any(needs_gradient for _, needs_gradient in column)))
    return joined


def _loss_and_sums(returned: Any) -> tuple[torch.Tensor, sums.Sums]:
    loss, extra = returned, {}
    if isinstance(returned, tuple | list) and len(returned) == 2:
        loss, extra = returned
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not isinstance(extra, Mapping):
        found = f"the shape {tuple(returned.shape)}" if is_dense(returned) else show(returned)
        raise TypeError(
            f"global_loss returned {found}. Return the loss as a tensor of one element, or (the "
            "loss, a dict for run.sums). It takes no count: the loss is divided by nothing."
        )
    if not loss.requires_grad:
        raise ValueError(
            "The loss that global_loss returned has no gradient. Compute it from the encoded rows, "
            "and encode without detach() or no_grad()."
        )
    return loss, sums.copy_of_sums(extra)


def _has_same_bits(first: torch.Tensor, again: torch.Tensor) -> torch.Tensor:
    if (first.shape, first.dtype, first.device) != (again.shape, again.dtype, again.device):
        return torch.tensor(False)
    return (as_bytes(first) == as_bytes(again.detach())).all()
