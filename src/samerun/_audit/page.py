"""An audit's report as one HTML page, with no script and nothing to fetch.

Its picture has a row for each rank and a column for each sample, in the order of the reference.
Many samples share a column, so the page's size does not grow with the data.
"""

from __future__ import annotations

from collections.abc import Iterator
from html import escape

import numpy as np

from samerun._audit.analysis import coverage
from samerun._audit.analysis.evidence import Epoch, Evidence
from samerun._audit.report import Report, conclusion, details, topology
from samerun._audit.trace import Array
from samerun._html import document

_COLUMNS, _WIDTH, _MARGIN, _ROW = 160, 800, 80, 30
_STYLE = """
:root { color-scheme: light dark; --once: #3b7dd8; --twice: #e8830c; --never: #c2255c }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 880px; margin: 2em auto; padding: 0 1em;
  overflow-wrap: anywhere }
h1 { font-size: 1.5em; margin: 0 } h2 { font-size: 1.1em; margin: 1.6em 0 .4em }
section { border-left: 4px solid var(--twice); background: #8881; padding: .1em 1em; margin: 1em 0 }
section h2 { font-family: ui-monospace, monospace; margin-top: .8em }
dl { display: grid; grid-template-columns: 7.5em 1fr; gap: .3em 1em } dt { opacity: .7 }
dd, figure { margin: 0 } svg { width: 100% } text { fill: currentColor; font-size: 13px }
.track { fill: #8882 } .once { fill: var(--once); color: var(--once) }
.twice { fill: var(--twice); color: var(--twice) }
.never { fill: var(--never); color: var(--never) }
"""


def page(report: Report, evidence: Evidence | None) -> str:
    parts = [
        f"<p>{topology(report)}. <strong>{conclusion(report)}</strong></p>",
        *(_pictures(evidence, {each.code for each in report.findings}) if evidence else ()),
    ]
    for finding in report.findings:
        parts.append(f"<section><h2>{finding.code}</h2><p>{escape(finding.summary)}</p><dl>")
        parts += [f"<dt>{k}</dt><dd>{escape(v)}</dd>" for k, v in details(finding).items()]
        parts.append("</dl></section>")
    if report.notes:
        parts += ["<h2>Notes</h2><ul>", *(f"<li>{escape(n)}</li>" for n in report.notes), "</ul>"]
    return document(f"Audit of {report.function}", _STYLE, parts)


def _pictures(evidence: Evidence, codes: set[str]) -> Iterator[str]:
    yield "<h2>Which rank saw which sample</h2>"
    if evidence.key is None and evidence.varies:
        yield "<p>The samples cannot be recognised without <code>--key</code>.</p>"
        return
    yield (
        "<p>Samples run from left to right, in the order that one rank delivers them.<br>"
        '<span class="once">&#9632;</span> seen &emsp; <span class="twice">&#9632;</span> seen too '
        'often &emsp; <span class="never">&#9632;</span> missing</p>'
    )
    for number, epoch in enumerate(evidence.first):
        yield from _picture(evidence, epoch, number, codes)


def _picture(evidence: Evidence, epoch: Epoch, number: int, codes: set[str]) -> Iterator[str]:
    """Draw an epoch. Mark only reported faults: a batch dropped on purpose is not "missing"."""
    reference, ids = evidence.reference[0], epoch.values(evidence.key)
    labels = reference.labels + epoch.labels
    everything = np.concatenate([reference.values(evidence.key), ids])
    _, firsts, inverse = np.unique(everything, return_index=True, return_inverse=True)
    samples = np.argsort(np.argsort(firsts))[inverse][len(reference) :]
    names = [labels[row] for row in np.sort(firsts)]
    is_repeated = np.zeros(len(names), bool)
    if evidence.is_stable(evidence.key) and "duplicate-samples" in codes:
        is_repeated[samples[coverage.surplus(evidence, epoch)]] = True
    rows = {}
    for rank in range(len(epoch.ranks)):
        seen = np.bincount(samples[epoch.rank == rank], minlength=len(names)) > 0
        rows[f"rank {rank}"] = {"twice": seen & is_repeated, "once": seen & ~is_repeated}
    if "missing-samples" in codes:
        rows["no rank"] = {"never": np.bincount(samples, minlength=len(names)) == 0}
    yield f'<figure><svg role="img" aria-label="Samples by rank in epoch {number}" '
    yield f'viewBox="0 0 {_MARGIN + _WIDTH} {(len(rows) + 1) * _ROW + 8}">'
    title = f'<text y="20"><tspan font-weight="bold">Epoch {number}</tspan></text>'
    yield f'{title}<text x="{_MARGIN}" y="20">{len(epoch):,} rows, {len(names):,} samples</text>'
    for line, (name, marks) in enumerate(rows.items(), 1):
        yield f'<g data-row="{name}" transform="translate({_MARGIN} {line * _ROW})">'
        yield f'<text x="-{_MARGIN}" y="18">{name}</text>'
        yield f'<rect class="track" width="{_WIDTH}" height="{_ROW - 4}"/>'
        yield from _bars(marks, names)
        yield "</g>"
    yield "</svg></figure>"


def _bars(marks: dict[str, Array], names: list[str]) -> Iterator[str]:
    """Stack a bar for each mark in each column. A single fault among many samples still shows."""
    columns = min(len(names), _COLUMNS)
    edges, width = np.arange(columns + 1) * len(names) // columns, _WIDTH / columns
    for column in range(columns):
        start, stop = edges[column : column + 2]
        floor = float(_ROW - 4)
        for mark, is_set in marks.items():
            if count := int(is_set[start:stop].sum()):
                height = min(max((_ROW - 4) * count / (stop - start), 4), floor)
                floor -= height
                name = names[start + int(is_set[start:stop].argmax())][:80]
                more = f" and {count - 1:,} more" if count > 1 else ""
                yield (
                    f'<rect class="{mark}" x="{column * width:.1f}" y="{floor:.1f}" '
                    f'width="{width - 1:.1f}" height="{height:.1f}">'
                    f"<title>{escape(name)}{more}</title></rect>"
                )
