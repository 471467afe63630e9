"""MkDocs hooks that let the same pages read well on GitHub and on the site.

A link to a file outside docs/ works on GitHub, but the site has only docs/. So the site gets a text
copy of each such file. The API page is a plain list of names, which the site follows with each
name's docstring. And Markdown would take a docstring's `>>>` for a quotation, so it gets a fence.
"""

import logging
import os
import re
from pathlib import Path

from markdown import Extension
from markdown.preprocessors import Preprocessor
from mkdocs.structure.files import File

_DOCS = Path(__file__).resolve().parent
_ROOT = _DOCS.parent
_UPWARD_LINK = re.compile(r"\[(?P<text>[^\[\]]*)\]\((?P<path>\.\./[^)#]*)(?:#[^)]*)?\)")
_API_NAME = re.compile(r"^- `(samerun[\w.]+)`", re.MULTILINE)
_DOCTEST = re.compile(r"(?:\A|(?<=\n\n))>>> .+(?:\n.+)*")
_log = logging.getLogger("mkdocs.hooks")


class _DoctestFences(Extension, Preprocessor):
    def extendMarkdown(self, md):
        md.preprocessors.register(self, "doctest_fences", 28)  # Just before fences are parsed.

    def run(self, lines):
        return _DOCTEST.sub(r"```pycon\n\g<0>\n```", "\n".join(lines)).split("\n")


def on_config(config):
    """Show doctests as code."""
    config.markdown_extensions.append(_DoctestFences())


def on_files(files, config):
    """Add a copy of each file outside docs/ that a page links to."""
    targets = {
        _target(page, link)
        for page in files.documentation_pages()
        for link in _UPWARD_LINK.finditer(page.content_string)
    }
    for target in sorted(targets):
        if target.is_file() and not target.is_relative_to(_DOCS):
            # Browsers assume no encoding for a text file, unless it starts with a byte-order mark.
            content = target.read_text("utf-8").encode("utf-8-sig")
            files.append(File.generated(config, _copy_of(target), content=content))
    return files


def on_page_markdown(markdown, page, **_):
    """Point links at those copies, and expand the API page."""
    markdown = _UPWARD_LINK.sub(lambda link: _link_on_site(page.file, link), markdown)
    if page.file.src_uri == "reference/api.md":
        sections = re.split(r"(?m)^(?=## )", markdown)
        return "".join(map(_with_docstrings, sections))
    return markdown


def _target(page, link):
    return (Path(page.abs_src_path).parent / link["path"]).resolve()


def _copy_of(target):
    return f"repository/{target.relative_to(_ROOT).as_posix().lstrip('.')}.txt"


def _link_on_site(page, link):
    target = _target(page, link)
    if target.is_relative_to(_DOCS):
        return link[0]
    if target.is_file():
        path = os.path.relpath(_DOCS / _copy_of(target), Path(page.abs_src_path).resolve().parent)
        return f"[{link['text']}]({path})"
    if not target.is_dir():
        _log.warning("%s links to %s, which does not exist.", page.src_uri, link["path"])
    return link["text"]  # The site has no page for a folder.


def _with_docstrings(section):
    directives = "".join(f"\n::: {name}\n" for name in _API_NAME.findall(section))
    return _API_NAME.sub(r"- [`\1`][\1]", section) + directives + "\n"
