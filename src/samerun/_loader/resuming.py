"""From a saved state to the order that continues it, on the same data or on changed data.

A state knows its data by a length and a fingerprint. That is enough to recognise appended rows:
the new data can say what it was when it had the old length (`Node.earlier`).
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import Any, Literal, NamedTuple

from samerun._dataset.recipe.nodes import Node
from samerun._errors import ResumeError, show
from samerun._loader import state as states
from samerun._loader.orders import LoaderData
from samerun._order.block_shuffle import Blocks
from samerun._order.epoch_order import EpochOrder, Growth
from samerun._order.mixture import MixSource, Mixture, counts, tree_of
from samerun._order.schedule import Order
from samerun._sources.base import former_reading

OnChange = Literal["raise", "extend", "next_epoch"]
ON_CHANGE = ("raise", "extend", "next_epoch")

Saved = Mapping[str, Any]

# A selection from an object in memory could have grown from an object of any length.
_MOST_CANDIDATES = 100_000
_KINDS = {"dataset": "a Dataset", "mix": "a Mix", "stream": "a Stream"}
_NEXT_EPOCH = "pass on_change='next_epoch' to abandon the rest of this epoch"


class Resumed(NamedTuple):
    order: Order
    step: int
    changes: list[str]
    """A phrase for each difference that `on_change` has accepted."""


def resume(state: object, order: Order, data: LoaderData, on_change: OnChange) -> Resumed:
    """Continue `state` with a loader whose order, had nothing changed, would be `order`."""
    saved = states.checked(state)
    _check_skips(saved, order)
    options = _option_differences(saved, order)
    changes = _data_differences(saved, order) + options
    if changes and on_change == "next_epoch":
        return Resumed(_from_next_epoch(saved, order), saved["step"], changes)
    if options or (changes and on_change == "raise"):
        extend = "" if options else ", pass on_change='extend' for new rows, sources or weights"
        raise ResumeError(
            f"The state was saved by another loader: {'; '.join(changes)}. Resuming would repeat "
            f"some samples and skip others. Restore what differs{extend}, or {_NEXT_EPOCH}."
            + _former_reading(data.rows._node)
            * (len(changes) > len(options))
        )
    if order.mixture is not None:
        sources = _advanced(saved) if changes else saved["sources"]
        strands = [
            _strand(strand, sources.get(strand.name), data.sources[strand.name], order)
            for strand in order.mixture.sources
        ]
        mixture = _mixture(strands, sources, saved["step"] if changes else saved["since"])
        return Resumed(replace(order, mixture=mixture), saved["step"], changes)
    index = saved["offset"] // order.global_batch_size
    is_in_line = saved["step"] == saved["epoch"] * order.steps_per_epoch + index
    if order.kind == "dataset" and is_in_line and not (changes or saved["growths"]):
        return Resumed(order, saved["step"], changes)
    course = replace(order.epoch_order, first_epoch=saved["epoch"])
    if order.kind == "dataset":
        course = _continued(order.epoch_order, saved, data.rows._node, "the data", order)
    first_step = saved["step"] - index
    return Resumed(
        replace(order, epoch_order=course, first_step=first_step), saved["step"], changes
    )


# What differs.


def _check_skips(saved: Saved, order: Order) -> None:
    if (ours := order.skips.before(saved["step"])) != saved["skipped"]:
        was, now = ([range(*pair) for pair in pairs] for pairs in (saved["skipped"], ours))
        edges = zip_longest(chain(*ours), chain(*saved["skipped"]), fillvalue=saved["step"])
        first = next(min(pair) for pair in edges if pair[0] != pair[1])
        raise ResumeError(
            f"The state is at step {saved['step']:,} of a run that has skipped "
            f"{was or 'no steps'}, and up to there skip_steps has {now or 'none'}. Keep the ranges "
            f"that are past as they were, or go back to step {first:,} or earlier: for a Run, move "
            "the later checkpoints out of its folder."
        )


def _option_differences(saved: Saved, order: Order) -> list[str]:
    if saved["kind"] != order.kind:
        return [f"the data was {_KINDS[saved['kind']]} and is {_KINDS[order.kind]}"]
    found = [
        f"{option} was {saved[option]!r} and is {getattr(order, option)!r}"
        for option in states.OPTIONS
        if saved[option] != getattr(order, option)
    ]
    if not found and (blocks := order.epoch_order.blocks) is not None:
        was, now = saved["lane_size"] or None, blocks.micro_batch_size
        if was != now:
            return [f"micro_batch_size, which shuffle='blocks' depends on, was {was} and is {now}"]
    return found


def _data_differences(saved: Saved, order: Order) -> list[str]:
    if saved["kind"] != order.kind or order.kind == "stream":
        return []
    if order.mixture is None:
        return _course_differences(saved, order.epoch_order, "the data")
    was = {
        name: each["weight"] for name, each in sorted(saved["sources"].items()) if each["weight"]
    }
    now = {strand.name: strand.weight for strand in order.mixture.sources}
    found = [f"the source {name!r} is new" for name in now if name not in was]
    found += [f"the source {name!r} is gone" for name in was if name not in now]
    if found or tree_of(list(was.values())) != order.mixture.tree:
        before, after = (", ".join(f"{n}={w:g}" for n, w in each.items()) for each in (was, now))
        found.append(f"the weights were {before} and are {after}")
    for strand in order.mixture.sources:
        if (source := saved["sources"].get(strand.name)) is not None:
            found += _course_differences(source, strand.epoch_order, f"the source {strand.name!r}")
    return found


def _course_differences(saved: Saved, course: EpochOrder, what: str) -> list[str]:
    if saved["length"] != course.length:
        return [f"{what} had {saved['length']:,} samples and has {course.length:,} (its length)"]
    if saved["fingerprint"] != course.fingerprint:
        return [
            f"for {what}, the fingerprint was {saved['fingerprint']} and is {course.fingerprint} "
            "(other files, another selection of rows, or another fingerprint=)"
        ]
    if course.blocks is not None and saved.get("blocks") not in (None, course.blocks.digest):
        return [f"{what} is cut into other blocks"]
    return []


def _former_reading(node: Node) -> str:
    """Return how to read these files as an earlier release did, if that gave other rows."""
    hint = former_reading(node.sources())
    return f" {hint}" if hint else ""


# Going on.


def _from_next_epoch(saved: Saved, order: Order) -> Order:
    if order.mixture is None:
        course = replace(order.epoch_order, first_epoch=_next_epoch(saved))
        return replace(order, epoch_order=course, first_step=saved["step"])
    sources, strands = _advanced(saved) if saved["kind"] == "mix" else {}, []
    for strand in order.mixture.sources:
        epoch = _next_epoch(sources[strand.name]) if strand.name in sources else 0
        strands.append(replace(strand, epoch_order=replace(strand.epoch_order, first_epoch=epoch)))
    if (saved["seed"], saved["shuffle"]) != (order.seed, order.shuffle):
        # A source that rests could not find its place in another order.
        fresh = {"offset": 0, "growths": []}
        sources = {name: {**s, "epoch": _next_epoch(s), **fresh} for name, s in sources.items()}
    return replace(order, mixture=_mixture(strands, sources, saved["step"]))


def _next_epoch(saved: Saved) -> int:
    """An epoch of which nothing is done has nothing to abandon."""
    return int(saved["epoch"] + (saved["offset"] > 0))


def _advanced(saved: Saved) -> dict[str, Saved]:
    """Return the sources of a saved `Mix` as they stand at its step."""
    sources = dict(saved["sources"])
    names = sorted(name for name, source in sources.items() if source["weight"])
    tree = tree_of([sources[name]["weight"] for name in names])
    places = (saved["step"] - saved["since"]) * saved["global_batch_size"]
    for name, count in zip(names, counts(tree, places), strict=True):
        source = sources[name]
        epochs, offset = divmod(source["offset"] + count, source["length"])
        growths = [] if epochs else source["growths"]
        sources[name] = source | {
            "epoch": source["epoch"] + epochs,
            "offset": offset,
            "growths": growths,
        }
    return sources


def _mixture(strands: list[MixSource], sources: Mapping[str, Saved], first_step: int) -> Mixture:
    active = {strand.name for strand in strands}
    resting = {name: {**each, "weight": 0} for name, each in sources.items() if name not in active}
    return Mixture(sources=tuple(strands), first_step=first_step, inactive=resting)


def _strand(strand: MixSource, saved: Saved | None, node: Node, order: Order) -> MixSource:
    if saved is None:
        return strand
    course = _continued(strand.epoch_order, saved, node, f"the source {strand.name!r}", order)
    return replace(strand, epoch_order=course, offset=saved["offset"])


def _continued(course: EpochOrder, saved: Saved, node: Node, what: str, order: Order) -> EpochOrder:
    """Return the course that goes on from `saved`, if the data is the same or only longer."""
    records = list(saved["growths"])
    if differences := _course_differences(saved, course, what):
        has_grown = saved["length"] < course.length
        if not has_grown and not _has_the_same_rows(saved, course, node):
            reason = f"{differences[0]}, so it has not just grown"
            raise _cannot_extend(reason, "Restore it", _former_reading(node))
        before = _earlier(node, saved["length"], saved["fingerprint"], what)
        _check_types(before, node, what)
        if has_grown and order.shuffle and saved["offset"]:
            records.append([saved["offset"], saved["length"], saved["fingerprint"]])
    growths = []
    for offset, length, fingerprint in records:
        if (blocks := course.blocks) is not None:
            cuts = _earlier(node, length, fingerprint, what).cuts()
            blocks = Blocks(cuts, blocks.batch_size, blocks.micro_batch_size)
            if length == saved["length"] and blocks.digest != saved["blocks"]:
                raise _cannot_extend(
                    f"the old rows of {what} are cut into other blocks", "Restore it"
                )
        growths.append(Growth(offset, length, fingerprint, blocks))
    return replace(course, first_epoch=saved["epoch"], growths=tuple(growths))


def _has_the_same_rows(saved: Saved, course: EpochOrder, node: Node) -> bool:
    """Tell whether the data below has grown, but only by rows that a filter or a split left out."""
    if course.blocks is not None and saved.get("blocks") not in (None, course.blocks.digest):
        return False
    return _find(node, saved["length"], saved["fingerprint"]) is not None


def _find(node: Node, length: int, fingerprint: str) -> Node | None:
    for candidate in islice(node.earlier(length, length), _MOST_CANDIDATES):
        if (candidate.length, candidate.fingerprint) == (length, fingerprint):
            return candidate
    return None


def _earlier(node: Node, length: int, fingerprint: str, what: str) -> Node:
    if (found := _find(node, length, fingerprint)) is not None:
        return found
    raise _cannot_extend(
        f"the first {length:,} samples of {what} are not known to be the old ones. That is so "
        "after an edit, a new file whose name sorts before an old one, another fingerprint=, a "
        "split() without a key, and when pack() has repacked the rows",
        "Build the old data as before and the new rows apart, and pass concat([old, new])",
        _former_reading(node),
    )


def _check_types(before: Node, node: Node, what: str) -> None:
    was, now = ([source.column_types() for source in each.sources()] for each in (before, node))
    if node.is_untransformed:  # A transform may well bring an appended data set into line.
        was += [types if types in was else was[0] for types in now[len(was) :]]
    for old, new in zip(was, now, strict=False):
        if old is not None and new is not None and old != new:
            name = next(name for name in (*old, *new) if old.get(name) != new.get(name))
            raise _cannot_extend(
                f"the new rows change a column's type in {what}: {show(name)} was "
                f"{old.get(name, 'absent')} and is {new.get(name, 'absent')}",
                "Write them with the old types",
            )


def _cannot_extend(reason: str, way_out: str, hint: str = "") -> ResumeError:
    return ResumeError(
        f"on_change='extend' cannot go on without repeating or losing samples: {reason}. "
        f"{way_out}, or {_NEXT_EPOCH}.{hint}"
    )
