"""Faulty loaders get their findings and no others, and their corrected twins get none.

All the loaders of a file share three launches, because starting processes is the cost.
"""

import ast
import importlib.util
from pathlib import Path

import pytest

from samerun._audit.analysis.findings import analyse
from samerun._audit.recording.launch import AuditPlan, Target, launch
from samerun._audit.run import plans

from reading import reference_module

GALLERY = Path(__file__).parent / "gallery"


def cases(file):
    """Yield each loader's name and the arguments of its `@finds`."""
    words = ast.parse((GALLERY / "case.py").read_text())
    codes = {}
    for line in words.body:
        if isinstance(line, ast.Assign) and isinstance(line.value, ast.Tuple):
            for name, value in zip(line.targets[0].elts, line.value.elts, strict=True):
                codes[name.id] = getattr(value, "value", None)
    for node in ast.parse(file.read_text()).body:
        for mark in getattr(node, "decorator_list", ()):
            options = {each.arg: each.value.value for each in mark.keywords}
            yield node.name, sorted(codes[name.id] for name in mark.args), options


def require(*names):
    for name in names:
        if not importlib.util.find_spec(name):
            reference_module(name)  # This skips, or in CI fails.


def check(name):
    file = GALLERY / name
    listed = list(cases(file))
    targets = tuple(Target(name, options.get("key"), file) for name, _, options in listed)
    launches = [launch(each) for each in plans(AuditPlan(targets, 2, 2, 60, 200)).values()]
    assert [each[0].failure for each in launches] == [None] * 3
    found, expected = {}, {}
    for (name, codes, options), *three in zip(listed, *launches, strict=True):
        findings, notes, _ = analyse(*three, options.get("key"))
        text, phrase = f"{findings} {notes}", options.get("says", "")
        found[name] = sorted(each.code for each in findings), phrase if phrase in text else text
        expected[name] = codes, phrase
    assert len(found) > 10
    assert found == expected


@pytest.mark.slow
@pytest.mark.usefixtures("without_torch")
def test_plain_python_and_samerun():
    check("plain.py")


@pytest.mark.slow
def test_torch():
    require("torch")
    check("with_torch.py")


@pytest.mark.engines
def test_tensorflow_hugging_face_and_webdataset(monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        monkeypatch.setenv(name, "1")
    require("torch", "tensorflow", "datasets", "webdataset")
    check("with_engines.py")
