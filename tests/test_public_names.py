import importlib
import inspect
import sys

import pytest

import samerun
import samerun.torch
from samerun.torch._training import Training

from harness import TESTS, run_python

ADAPTERS = ["accelerate", "deepspeed", "jax", "keras", "lightning", "tensorflow", "transformers"]
MADE_BY_USERS = ("Dataset", "Loader", "Mix", "Replicas", "Run", "Stream", "World")
# Their methods are the framework's to name and to call.
FRAMEWORK_SUBCLASSES = ("Backup", "Batches", "DataModule", "Position", "Strategy", "Trainer")


def call(name, function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def public_lines(*modules):
    for module in modules:
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield call(name, value)
                continue
            if value.__name__ in FRAMEWORK_SUBCLASSES:
                yield call(name, value.__init__)
                continue
            # Steps and errors are made by samerun, so how they are made is not public.
            made_by_users = value.__name__ in MADE_BY_USERS
            yield call(name, value) if made_by_users else name
            inherited = vars(Training) if issubclass(value, Training) else ()
            for member in sorted(
                {*vars(value), *inherited, *getattr(value, "__annotations__", ())}
            ):
                found = getattr(value, member, None)
                if not member.startswith("_"):
                    yield call(f"{name}.{member}", found) if callable(found) else f"{name}.{member}"


def test_the_public_names_are_the_listed_ones():
    """A line there may gain an argument with a default. It may never go or change otherwise."""
    listed = (TESTS / "golden/api.txt").read_text().splitlines()
    assert list(public_lines(samerun, samerun.torch)) == listed


class NoFrameworks:
    @staticmethod
    def find_spec(name, *_):
        if name in (*ADAPTERS, "pytorch_lightning"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_without_its_framework_names_the_extra(name, monkeypatch):
    for loaded in list(sys.modules):
        if loaded.removeprefix("samerun.").split(".")[0] in (name, "pytorch_lightning"):
            monkeypatch.delitem(sys.modules, loaded)
    monkeypatch.setattr(sys, "meta_path", [NoFrameworks, *sys.meta_path])
    with pytest.raises(ImportError, match=rf"needs {name},.*pip install 'samerun\[{name}\]'"):
        importlib.import_module(f"samerun.{name}")


def test_importing_loads_no_framework_and_starts_nothing():
    program = (
        "import sys, threading, psutil, samerun;"
        "print({'torch', 'jax', 'tensorflow', 'ray'} & set(sys.modules),"
        " threading.active_count(), psutil.Process().children())"
    )
    assert run_python("-c", program) == (0, "set() 1 []\n")
