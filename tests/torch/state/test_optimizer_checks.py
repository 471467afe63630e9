"""An optimizer is accepted under FSDP only if slices of a tensor get the bits of the full one."""

import pytest
import torch
from torch import nn

from samerun.torch import _optimizer_checks

from workloads import bits


def stepped_whole_and_in_slices(kind, options, dtype, lr):
    values = (torch.randn(11, 300, 33, generator=torch.Generator().manual_seed(1)) / 50).to(dtype)

    def stepped(slices):
        parameters = [nn.Parameter(each[0].clone()) for each in slices]
        optimizer = kind(parameters, lr=lr, **options)
        for number in range(1, len(values)):
            for parameter, each in zip(parameters, slices, strict=True):
                parameter.grad = each[number].clone()
            optimizer.step()
        return optimizer, bits(torch.cat(parameters))

    return *stepped([values]), stepped(values.tensor_split(29, dim=1))[1]


class NarrowTail(torch.optim.Optimizer):
    """As a vector kernel may, it rounds what is left after its last full register differently."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        for p in group["params"]:
            flat, gradient, end = p.view(-1), p.grad.view(-1), p.numel() // 16 * 16
            flat[:end] -= gradient[:end] * group["lr"]
            flat[end:] = flat[end:].double() - gradient[end:].double() * group["lr"]


@pytest.mark.parametrize("lr", [1e-3, 1e-5])
def test_an_optimizer_that_rounds_slices_differently_is_refused(lr):
    optimizer, whole, in_slices = stepped_whole_and_in_slices(NarrowTail, {}, torch.float32, 0.3)
    assert whole != in_slices
    optimizer.param_groups[0]["lr"] = lr
    with pytest.raises(ValueError, match=r"NarrowTail \(on float32\) gives other bits on slices"):
        _optimizer_checks.check_takes_slices(optimizer, by_data_parallel=True, widens=False)


@pytest.mark.parametrize("lr", [1e-3, 1e-5])
@pytest.mark.parametrize(
    ("kind", "options", "dtype"),
    [
        (torch.optim.AdamW, {}, torch.float32),
        (torch.optim.AdamW, {"foreach": True}, torch.float32),
        (torch.optim.AdamW, {"fused": True}, torch.float32),
        (torch.optim.Adam, {"weight_decay": 0.1}, torch.bfloat16),
        (torch.optim.SGD, {}, torch.bfloat16),
        (torch.optim.SGD, {"momentum": 0.9, "fused": True}, torch.float32),
    ],
)
def test_a_stock_optimizer_that_is_accepted_has_the_same_bits_on_slices(kind, options, dtype, lr):
    """Which are refused depends on this processor's kernels."""
    optimizer, whole, in_slices = stepped_whole_and_in_slices(kind, options, dtype, lr)
    try:
        _optimizer_checks.check_takes_slices(optimizer, by_data_parallel=True, widens=False)
    except ValueError:
        assert options.get("fused") or dtype == torch.bfloat16
    else:
        assert in_slices == whole
