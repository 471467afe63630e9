"""Rules of the source tree that ruff and import-linter cannot check."""

import ast
import functools
import graphlib
import re

from harness import ROOT

SOURCE = ROOT / "src"
MOST_FILES = 16


def modules():
    paths = SOURCE.glob("samerun/**/*.py")
    names = {path: ".".join(path.relative_to(SOURCE).with_suffix("").parts) for path in paths}
    return {name.removesuffix(".__init__"): path for path, name in names.items()}


@functools.cache
def imports_in(path):
    """Return (module, name) for every import of samerun, wherever in the file it stands."""
    found = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("samerun"):
            found += [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Import):
            found += [(each.name, "") for each in node.names if each.name.startswith("samerun")]
    return found


def test_no_files_import_each_other_in_a_circle():
    known = modules()
    graph = {
        importer: {
            f"{module}.{name}" if f"{module}.{name}" in known else module
            for module, name in imports_in(path)
        }
        for importer, path in known.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # A CycleError names the files.
    assert sorted(order) == sorted(known)


def test_no_module_imports_a_private_name_of_another():
    known = modules()
    private = [
        f"{importer} imports {module}.{name}"
        for importer, path in known.items()
        for module, name in imports_in(path)
        if name.startswith("_") and not name.startswith("__") and f"{module}.{name}" not in known
    ]
    assert private == []


def test_a_folder_is_short_enough_to_show_its_parts():
    tops = [ROOT / name for name in ("src", "tests", "docs", "benchmarks", "examples")]
    folders = {path.parent for top in tops for path in top.rglob("*.py")}
    folders |= {path.parent for path in ROOT.glob("docs/**/*.md")}
    counts = {folder: sum(path.is_file() for path in folder.iterdir()) for folder in folders}
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


def test_the_examples_index_lists_every_script_and_its_links_lead_somewhere():
    folder = ROOT / "examples"
    links = set(re.findall(r"\]\(([^)#]+)", (folder / "README.md").read_text()))
    assert {path.name for path in folder.glob("*.py")} <= links
    assert [link for link in links if not (folder / link).exists()] == []
