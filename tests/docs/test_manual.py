"""The manual's code does what the manual says.

A comment on the line before a code block, which readers do not see, says what the block is:

- `<!-- runs -->`: a Python or shell block that is run, in one empty folder for each page. A page's
  Python blocks share their variables. A `text` block right after it is its stdout, in which a line
  `...` stands for anything.
- `<!-- NAME.py -->`: a file that the page's shell commands use. A later `diff` block edits it.

Any other Python block is a fragment, and only has to compile.
"""

import ast
import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from harness import ROOT

DOCS = ROOT / "docs"
BLOCK = re.compile(
    r"^(?:<!-- (?P<mark>\S+) -->\n)?```(?P<language>\w+)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)
END_OF_BLOCK = "=== end of block ==="
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}


class Block(NamedTuple):
    mark: str | None
    language: str
    code: str
    output: str | None


PAGES = {
    str(path.relative_to(DOCS)): [
        Block(**found.groupdict()) for found in BLOCK.finditer(path.read_text())
    ]
    for path in sorted(DOCS.rglob("*.md"))
}


def runnable(page, language):
    return [block for block in PAGES[page] if (block.mark, block.language) == ("runs", language)]


def pages_with_python():
    for page in PAGES:
        if blocks := runnable(page, "python"):
            imports_torch = any("import torch" in block.code for block in blocks)
            yield pytest.param(page, marks=[pytest.mark.slow] if imports_torch else [])


def is_shown(output, shown):
    pattern = ".*".join(map(re.escape, shown.split("...\n")))
    return re.fullmatch(pattern, output, re.DOTALL) is not None


def run_shell(commands, folder):
    """Return what the commands print to stdout. They must all succeed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with subprocess.Popen(
        ["bash", "-ec", commands],
        cwd=folder,
        env={**os.environ, **ON_THE_CPU, "PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            output, _ = shell.communicate(timeout=200)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0, f"{commands}\n{output}"
    return output


def patched(text, diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] or line for line in lines if line[0] != "+")
        new = "".join(line[1:] or line for line in lines if line[0] != "-")
        assert text.count(old) == 1, f"these lines are not in the file once:\n{old}"
        text = text.replace(old, new)
    return text


def follow(page, folder):
    """Do as the page says, and return each shell block with what it printed."""
    file, results = None, []
    for block in PAGES[page]:
        if (block.mark, block.language) == ("runs", "sh"):
            results.append((block, run_shell(block.code, folder)))
        elif block.mark not in (None, "runs"):
            file = folder / block.mark
            file.write_text(block.code)
        elif block.language == "diff":
            file.write_text(patched(file.read_text(), block.code))
    return results


@pytest.mark.parametrize("page", list(pages_with_python()))
def test_python_snippets_print_what_is_shown(page, tmp_path):
    blocks = runnable(page, "python")
    script = "".join(f"{block.code}print({END_OF_BLOCK!r})\n" for block in blocks)
    (tmp_path / "page.py").write_text(script)
    printed = run_shell("python -W error::UserWarning page.py", tmp_path)
    outputs = printed.split(f"{END_OF_BLOCK}\n")[:-1]
    for block, output in zip(blocks, outputs, strict=True):
        assert is_shown(output, block.output or ""), f"{block.code}\nprinted:\n{output}"


def test_every_python_block_compiles():
    for page, blocks in PAGES.items():
        for block in blocks:
            if block.language == "python":
                compile(block.code, page, "exec")


def test_no_marked_block_goes_untested():
    for page, blocks in PAGES.items():
        marks = re.findall(r"<!-- (runs|\S+\.py) -->", (DOCS / page).read_text())
        assert marks == [block.mark for block in blocks if block.mark], page


def test_the_tutorials_edits_lead_to_its_finished_script():
    first, finished = (block.code for block in PAGES["tutorial.md"] if block.mark == "train.py")
    for block in PAGES["tutorial.md"]:
        if block.language == "diff":
            first = patched(first, block.code)
    # The tutorial has its reader replace everything after this line.
    last_line = "lr=0.01)\n"
    assert first.partition(last_line)[0] == finished.partition(last_line)[0]


@pytest.mark.slow
def test_the_tutorials_killed_run_ends_on_the_unbroken_runs_digest(tmp_path):
    results = follow("tutorial.md", tmp_path)

    # The numbers depend on the CPU and on when the kill lands.
    def lines(text):
        return set(re.sub(r"[0-9a-f]{64}|-?\d[\d.]*", "N", text).splitlines())

    for block, output in results:
        assert lines(block.output) - {"..."} <= lines(output), f"{block.code}\nprinted:\n{output}"

    ddp, whole, killed, _, resumed, _, alone = (output.splitlines() for _, output in results)
    assert ddp[0] != ddp[1]
    assert len(killed) < len(whole)
    assert 1 < len(resumed) < len(whole)
    assert resumed == whole[-len(resumed) :]
    assert alone == whole


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if runnable(p, "sh") and p != "tutorial.md"])
def test_shell_commands_print_what_is_shown(page, tmp_path):
    for block, output in follow(page, tmp_path):
        assert is_shown(output, block.output or ""), f"{block.code}\nprinted:\n{output}"


def test_the_api_page_lists_every_public_name():
    package, public = ROOT / "src/samerun", []
    for path in [*package.glob("*.py"), *package.glob("*/__init__.py")]:
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        module = module.removesuffix(".__init__")
        # From the source, since importing an adapter needs its framework.
        names = re.search(r"^__all__ = (\[.*?\])", path.read_text(), re.DOTALL | re.MULTILINE)
        if names and "._" not in module:
            public += [f"{module}.{name}" for name in ast.literal_eval(names[1])]
    listed = re.findall(r"(?m)^- `([\w.]+)`", (DOCS / "reference/api.md").read_text())
    assert sorted(listed) == sorted(public)
