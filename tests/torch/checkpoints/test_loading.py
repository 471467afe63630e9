"""Our shortcuts for many tensors give what `torch.load` and `load_state_dict` give."""

import io
import os
from unittest.mock import Mock, patch

import pytest
import torch
from torch import nn

from samerun import ResumeError
from samerun._compat.torch.loading import load_optimizer, load_state_dict, load_tensor
from samerun.torch._checkpoints.format import CheckpointReader, finish, write_pieces
from samerun.torch._tensors.shards import Piece

GRID = torch.arange(120.0).reshape(2, 3, 4, 5)
USUAL = [
    *(GRID.to(dtype) for dtype in (torch.bfloat16, torch.float64, torch.bool, torch.complex64)),
    GRID.contiguous(memory_format=torch.channels_last),
    GRID[1, :, ::2].mT,
    torch.tensor(7),
]
UNUSUAL = [GRID.to(torch.float8_e4m3fn), GRID.to(torch.uint16), (GRID * 1j).conj()]


def test_a_tensor_loads_as_by_torch_which_only_unusual_ones_need(monkeypatch):
    monkeypatch.setattr(torch, "load", slow_load := Mock(wraps=torch.load))
    for tensor in (*USUAL, *UNUSUAL):
        torch.save(tensor, file := io.BytesIO())
        loaded = load_tensor(bytearray(file.getvalue()), tensor.dtype)
        assert (loaded.dtype, loaded.stride()) == (tensor.dtype, tensor.stride())
        assert loaded.tolist() == tensor.tolist()
    assert slow_load.call_count == len(UNUSUAL)


def test_any_box_is_read_across_the_pieces_of_several_ranks(tmp_path):
    whole = torch.arange(35).reshape(5, 7)
    for rank, (row, column) in enumerate([(0, 0), (0, 4), (3, 0), (3, 4)]):
        piece = Piece(whole[row : row + 3, column : column + 4], (5, 7), (row, column))
        write_pieces(tmp_path, rank, {"model.a": piece}, {}, None)
    finish(tmp_path, 4, b"", {}, linked={})
    reader = CheckpointReader(tmp_path)
    for row, column, height, width in [(0, 0, 5, 7), (2, 3, 2, 3), (3, 4, 2, 3), (5, 0, 0, 7)]:
        box = reader.read("model.a", (row, column), (height, width))
        assert torch.equal(box, whole[row : row + height, column : column + width])
    os.truncate(tmp_path / "__3_0.distcp", 100)
    with pytest.raises(ResumeError, match="was cut short"):
        reader.read("model.a", (0, 0), (5, 7))


def hooked_model(calls):
    def rename(module, state, prefix, metadata, *_):
        calls.append((prefix, list(state), metadata))
        if f"{prefix}old" in state:
            state[f"{prefix}0.bias"] = state.pop(f"{prefix}old")

    model = nn.Sequential(*(nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)) for _ in range(11)))
    model.own, model.absent = nn.Parameter(torch.rand(1)), None
    for name, module in model.named_modules():
        module.register_load_state_dict_pre_hook(rename)
        module.register_load_state_dict_post_hook(lambda _, keys, name=name: calls.append(name))
    return model


@pytest.fixture
def all_are_wide(monkeypatch):
    monkeypatch.setattr("samerun._compat.torch.loading._MANY_CHILDREN", 1)


def test_only_a_module_with_hundreds_of_children_is_not_left_to_torch():
    def is_left_to_torch(count):
        model = nn.Sequential(nn.ModuleList(nn.Identity() for _ in range(count)))
        with patch.object(nn.Module, "load_state_dict", autospec=True) as stock:
            load_state_dict(model, {})
        return stock.called

    assert is_left_to_torch(100)
    assert not is_left_to_torch(500)


class Counting(nn.Linear):
    def get_extra_state(self):
        return self.count

    def set_extra_state(self, count):
        self.count = count

    def _load_from_state_dict(self, state, prefix, *others):
        state[f"{prefix}bias"] = state[f"{prefix}bias"] + 1
        super()._load_from_state_dict(state, prefix, *others)


def test_tied_parametrized_and_extra_state_load_as_by_torch(all_are_wide):
    def make(count):
        model = nn.Sequential(Counting(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
        model[0].count, model[1].weight = count, model[0].weight
        nn.utils.parametrizations.weight_norm(model[2])
        return model.append(model[1])

    state, ours, theirs = make(7).state_dict(), make(0), make(0)
    load_state_dict(ours, state)
    theirs.load_state_dict(state)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert ours[0].count == 7
    del state["1.bias"]
    with pytest.raises(RuntimeError, match=r'Missing key.*"1\.bias"'):
        load_state_dict(ours, state)
    ours.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    load_state_dict(ours, state)
    ours.register_load_state_dict_post_hook(lambda _, keys: keys)
    with pytest.raises(AssertionError, match="return new values"):
        load_state_dict(ours, state)


def test_a_state_loads_with_the_hooks_and_the_errors_of_torch(all_are_wide):
    state, our_calls, their_calls = hooked_model([]).state_dict(), [], []
    state["1.old"] = state.pop("1.0.bias")
    load_state_dict(ours := hooked_model(our_calls), state)
    (theirs := hooked_model(their_calls)).load_state_dict(state)
    assert our_calls == their_calls
    assert all(map(torch.equal, ours.state_dict().values(), theirs.state_dict().values()))
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"10\.0\.new"'):
        load_state_dict(ours, state | {"10.0.new": torch.ones(1)})
    with pytest.raises(RuntimeError, match="size mismatch for own"):
        load_state_dict(ours, state | {"own": torch.ones(2)})
    ours.load_state_dict = Mock()
    load_state_dict(ours, state)
    ours.load_state_dict.assert_called_once_with(state)


@pytest.mark.parametrize("has_hook", [False, True])
def test_an_optimizer_loads_as_by_torch(has_hook):
    def make(lr):
        groups = [
            {"params": nn.Linear(2, 2).parameters(), "fused": fused} for fused in (None, True)
        ]
        return torch.optim.Adam(groups, lr=lr)

    trained, ours, seen = make(0.5), make(0.1), []
    for parameter in (p for group in trained.param_groups for p in group["params"]):
        parameter.grad = torch.rand_like(parameter)
    trained.step()
    if has_hook:
        ours.register_load_state_dict_pre_hook(lambda _, state: seen.extend(state["param_groups"]))
    load_optimizer(ours, state := trained.state_dict())
    assert seen == state["param_groups"] * has_hook
    assert ours.state_dict()["param_groups"] == state["param_groups"]
    torch.testing.assert_close(ours.state_dict()["state"], state["state"], rtol=0, atol=0)
