"""The checkpoint directory and the manifests, with no tensors and no ranks."""

import shutil

from samerun._run_folder.checkpoints import CheckpointDirectory
from samerun._run_folder.manifest import find_damage, read_manifest, record_of, write_manifest

from harness import TESTS, run_python

GOLDEN = TESTS / "golden/checkpoint-v1/run"

WITHOUT_TORCH = """
import importlib, pathlib, pkgutil, sys
import samerun._run_folder as package
for module in pkgutil.iter_modules(package.__path__):
    importlib.import_module(f"{package.__name__}.{module.name}")
directory = package.folder.RunFolder(pathlib.Path(sys.argv[1])).checkpoints
[path] = directory.paths()
damage = package.manifest.find_damage(path, package.manifest.read_manifest(path)["files"])
print(directory.steps(), damage, "torch" in sys.modules)
"""


def test_a_released_run_is_listed_and_verified_without_importing_torch():
    assert run_python("-c", WITHOUT_TORCH, GOLDEN) == (0, "[4] None False\n")


def test_the_writer_still_writes_the_released_manifest(tmp_path):
    released = GOLDEN / "checkpoints/step-00000004"
    manifest = read_manifest(released)
    facts = {key: manifest[key] for key in ("step", "loader", "conditions")}
    write_manifest(
        tmp_path, facts, {name: record_of(released / name) for name in manifest["files"]}
    )
    assert (tmp_path / "manifest.json").read_bytes() == (released / "manifest.json").read_bytes()


def test_damage_is_named(tmp_path):
    path = shutil.copytree(GOLDEN / "checkpoints/step-00000004", tmp_path / "copy")
    files = read_manifest(path)["files"]
    (path / "structure.pickle").write_bytes(b"short")
    assert find_damage(path, files) == "structure.pickle has 5 bytes instead of 9,337"
    text = (path / "manifest.json").read_text()
    (path / "manifest.json").write_text(text.replace('"seed": 7', '"seed": 8'))
    assert read_manifest(path) == "manifest.json does not match its checksum"


def add(directory, step, not_finite=None, keep=9):
    draft = directory.make_draft()
    write_manifest(draft, {"step": step, "not_finite": not_finite}, {})
    assert step not in directory.steps()
    directory.publish(draft, step, keep)


def test_old_checkpoints_go_but_the_newest_finite_one_stays(tmp_path):
    directory = CheckpointDirectory(tmp_path)
    for step in range(1, 6):
        add(directory, step, not_finite="model.bias" if step > 2 else None, keep=2)
    assert directory.steps() == [2, 4, 5]
    directory.delete_hidden()
    assert sorted(directory.path.iterdir()) == directory.paths()


def test_steps_are_in_numeric_order_and_leave_out_what_is_no_checkpoint(tmp_path):
    directory = CheckpointDirectory(tmp_path)
    assert directory.steps() == []
    for step in (100_000_000, 99_999_999, 3):
        add(directory, step)
    directory.set_aside("step-00000003")
    directory.path_of(7).touch()
    directory.make_draft()
    assert directory.steps() == [99_999_999, 100_000_000]
