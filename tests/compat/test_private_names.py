"""torch's private names, and those that only some releases have, are used in one package."""

import ast
import re

import pytest

from harness import ROOT

SOURCE = ROOT / "src/samerun"
COMPAT = SOURCE / "_compat/torch"
# These have no underscore, but belong to private classes or are missing from a supported release.
UNSTABLE = {
    *("all_gather_single", "all_gather_into_tensor", "reduce_scatter_single"),
    *("reduce_scatter_tensor", "grad_dtype", "reset_iter_state", "split_factor"),
    *("fsdp_params", "fsdp_placement", "sharded_param", "unsharded_param", "unsharded_grad_data"),
    *("padded_sharded_param_size", "post_backward", "reduce_scatter_unused_params", "dataset_iter"),
}
OF_PYTHON = {"_asdict", "_replace", "_fields", "_make", "_exit", "_ArgumentGroup"}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def is_on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if is_on_self(node) else []


def imported_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def private_uses(tree, ours):
    """Yield the names that a module takes from torch's insides. `ours` are those of samerun."""
    nodes, imports = list(ast.walk(tree)), list(imported_in(tree))
    texts = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    for path in (*imports, *texts, *map(ast.unparse, attributes)):
        if re.fullmatch(r"torch(\.\w+)*\._[A-Za-z][\w.]*", path):
            yield path
    if not any(re.match(r"(samerun\.(_compat\.)?)?torch\b", path) for path in imports):
        return
    names = {node.attr for node in attributes if not is_on_self(node)}
    for call in nodes:
        if isinstance(call, ast.Call) and ast.unparse(call.func) in ("getattr", "hasattr"):
            names |= {str(each.value) for each in call.args[1:2] if isinstance(each, ast.Constant)}
    inherited = {node.attr for node in attributes if is_on_self(node)} - ours
    yield from (name for name in names - ours - OF_PYTHON | inherited if is_private(name))
    yield from names & (UNSTABLE | {"_parameters", "_buffers", "_modules", "_version"})


@pytest.fixture(scope="module")
def trees():
    paths = [path for path in SOURCE.rglob("*.py") if path.parent != COMPAT]
    return {path: ast.parse(path.read_text()) for path in paths}


@pytest.fixture(scope="module")
def ours(trees):
    return {name for tree in trees.values() for name in defined_in(tree)}


def test_no_other_module_uses_a_private_name_of_torch(trees, ours):
    found = {str(path.relative_to(SOURCE)): {*private_uses(t, ours)} for path, t in trees.items()}
    assert {path: names for path, names in found.items() if names} == {}, f"move them to {COMPAT}"


@pytest.mark.parametrize(
    "code",
    [
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "from torch._C._distributed_c10d import TCPStore",
        "import torch.utils.data._utils.fetch",
        "import sys; sys.modules.get('torch._dynamo')",
        "import torch; torch._foreach_mul_(gradients, 2)",
        "import torch; module._buffers",
        "import torch; module._get_fsdp_state()",
        "import torch; getattr(tensor, '_local_tensor', tensor)",
        "import torch; parameter.grad_dtype",
        "import torch.distributed as dist; dist.all_gather_single",
        "from torch.distributed.elastic import agent; self._remaining_restarts",
    ],
)
def test_each_kind_of_use_is_found(ours, code):
    assert list(private_uses(ast.parse(code), ours))
