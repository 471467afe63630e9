"""The examples of CONTRIBUTING.md work when they are added as it says, and its paths exist."""

import gzip
import os
import re
import shutil
import struct

import pytest

from harness import ROOT, free_port, run_python

PAGE = (ROOT / "CONTRIBUTING.md").read_text()
SOURCE = ROOT / "src/samerun"

TRAIN = """
import os, sys, torch, samerun as sr
from samerun.torch import Run, init

init()
rows = torch.tensor([[1.0], [1.0], [1e8], [-1e8]])  # From the left, the ones are lost.
loader = sr.Loader(rows, global_batch_size=4, micro_batch_size=1)
model = torch.nn.Linear(1, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters())
run = Run(sys.argv[1], model=model, optimizer=optimizer, loader=loader, summation=sys.argv[2])
run.backward(loader.step(0), lambda batch: model(batch).sum())
os.write(1, f"gradient {model.weight.grad.item()}\\n".encode())
"""


def add_example(heading, table_file, table, import_line, folder):
    """Copy the package, add a section's module and its line, and return how to use that copy."""
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    module, line = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    package = shutil.copytree(SOURCE, folder / "copy/samerun")
    (package / re.search(r"Save it as\s`(.*?)`", section)[1]).write_text(module)
    text, count = re.subn(
        rf"(?m)^{table}\b.*= \{{\n",
        lambda found: f"{import_line}\n{found[0]}    {line}",
        (package / table_file).read_text(),
    )
    assert count == 1
    (package / table_file).write_text(text)
    return {"env": {"PYTHONPATH": str(package.parent)}, "cwd": folder}


def test_the_format_reads_plain_and_compressed_files(tmp_path):
    copy = add_example("Add a file format", "_sources/formats/__init__.py", "FORMATS", "", tmp_path)
    content = b"\0PTS" + struct.pack("<4f", 1, 2, 3, 4)
    (tmp_path / "a.pts").write_bytes(content)
    (tmp_path / "b.pts.gz").write_bytes(gzip.compress(content))
    program = (
        "import samerun as sr;"
        "loader = sr.Loader(sr.read(['a.pts', 'b.pts.gz']), global_batch_size=4, workers=1);"
        "print([batch['y'].tolist() for batch in loader])"
    )
    assert run_python("-c", program, **copy) == (0, "[[2.0, 4.0, 2.0, 4.0]]\n")


def test_the_launcher_pins_ranks_and_restarts_them(tmp_path):
    import_line = "from samerun._launch.pinned import PinnedEngine"
    copy = add_example("Add a launcher", "_launch/engines.py", "ENGINES", import_line, tmp_path)
    (tmp_path / "rank.py").write_text(
        "import os, sys, time\n"
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': sys.exit(3)\n"
        "while len(os.sched_getaffinity(0)) > 1: time.sleep(0.01)\n"
        "os.write(1, f'pinned to {os.sched_getaffinity(0).pop()}\\n'.encode())\n"
    )
    flags = "--on", "pinned", "--port", free_port(), "-n", 2
    code, output = run_python("-m", "samerun", "launch", *flags, "rank.py", **copy)
    assert (code, output.count("restart 1 of 3")) == (0, 1), output
    cores = (sorted(os.sched_getaffinity(0)) * 2)[:2]
    assert sorted(map(int, re.findall(r"pinned to (\d+)", output))) == cores


@pytest.mark.slow
def test_the_summation_keeps_what_the_ordered_one_loses_on_any_ranks(tmp_path):
    table = "torch/_gradients/summation.py"
    import_line = "from samerun.torch._gradients.right_sum import is_due"
    copy = add_example("Add a reducer", table, "SUMMATIONS", import_line, tmp_path)
    (tmp_path / "train.py").write_text(TRAIN)

    def gradients(ranks, summation):
        arguments = "train.py", f"{summation}-{ranks}", summation
        code, output = run_python("-m", "samerun", "launch", "-n", ranks, *arguments, **copy)
        assert code == 0, output
        return re.findall(r"gradient (\S+)\n", output)

    assert gradients(1, "ordered") == ["0.0"]
    assert (gradients(1, "right"), gradients(2, "right")) == (["0.5"], ["0.5"] * 2)


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_paths_that_a_page_names_exist(page):
    text = re.sub(r"Save it as\s`.*?`", "", (ROOT / page).read_text())
    in_source = re.findall(r"`((?:_[a-z]|torch/)[\w/.]*)`", text)
    in_source = [path for path in in_source if path != "_start"]  # a method
    missing = [path for path in in_source if not (SOURCE / path).exists()]
    missing += [
        path
        for path in re.findall(r"`((?:tests|docs)/[\w/.]*)`", text)
        if not (ROOT / path).exists()
    ]
    assert in_source
    assert missing == []
