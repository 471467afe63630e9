"""From a saved state to the order that continues it, on the same data or on changed data.

A state records only a length and a fingerprint of its data. That is enough to recognise appended
rows: the new data can compute the fingerprint that it had at the old length (`Node.earlier`).
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import Literal

from samerun._dataset.recipe.blend import Blended
from samerun._dataset.recipe.nodes import Node
from samerun._errors import ResumeError, show
from samerun._loader.state import (
    OPTIONS,
    DataState,
    LoaderState,
    SourceState,
    checked,
    sampling_options,
)
from samerun._order.block_shuffle import Blocks
from samerun._order.epoch_order import EpochOrder, Growth
from samerun._order.mixture import MixSource, Mixture, counts, tree_of
from samerun._order.order import Order
from samerun._order.sizes import Epochs, Sizes
from samerun._sources.base import former_reading

OnChange = Literal["raise", "extend", "next_epoch"]
ON_CHANGE = ("raise", "extend", "next_epoch")

# A selection from an object in memory could have grown from an object of any length.
_MOST_CANDIDATES = 100_000
_KINDS = {"dataset": "a Dataset", "mix": "a Mix", "stream": "a Stream"}
_NEXT_EPOCH = "pass on_change='next_epoch' to abandon the rest of this epoch"


def resume(
    state: object, order: Order, node: Node, on_change: OnChange
) -> tuple[Order, int, list[str]]:
    """Return the order that continues `state`, its step, and a phrase for each accepted change.

    `order` is the loader's, had nothing changed.
    """
    saved = checked(state)
    _check_skips(saved, order)
    data, options = _data_differences(saved, order), _option_differences(saved, order)
    changes = data + options + _extensions(saved, order)
    if changes and on_change == "next_epoch":
        return _from_next_epoch(saved, order), saved["step"], changes
    if options or (changes and on_change == "raise"):
        if data or options:
            harm = "repeat some samples and skip others"
            extend = "" if options else ", pass on_change='extend' for new rows, sources or weights"
        else:
            harm, extend = "change the batches to come", ", pass on_change='extend' to accept that"
        hint = _former_reading(node) if data else ""
        raise ResumeError(
            f"The state was saved by another loader: {'; '.join(changes)}. Resuming would {harm}. "
            f"Restore what differs{extend}, or {_NEXT_EPOCH}.{hint}"
        )
    if order.mixture is None:
        return _continued_order(saved, order, node, bool(data)), saved["step"], changes
    assert isinstance(node, Blended)
    # With a change, the new weights begin at the saved step.
    states = _sources_at_step(saved) if data else saved["sources"]
    active = []
    for source in order.mixture.sources:
        if (old := states.get(source.name)) is not None:
            child, what = node.children[source.name], f"the source {source.name!r}"
            epoch_order = _continued(source.epoch_order, old, child, what, order)
            source = replace(source, epoch_order=epoch_order, offset=old["offset"])
        active.append(source)
    mixture = _mixture(active, states, saved["step"] if data else saved["since"])
    return replace(order, mixture=mixture), saved["step"], changes


# What differs.


def _check_skips(saved: LoaderState, order: Order) -> None:
    ours = order.skips.before(saved["step"])
    if ours != saved["skipped"]:
        was, now = ([range(*pair) for pair in pairs] for pairs in (saved["skipped"], ours))
        edges = zip_longest(chain(*ours), chain(*saved["skipped"]), fillvalue=saved["step"])
        first = next(min(pair) for pair in edges if pair[0] != pair[1])  # the first to differ
        raise ResumeError(
            f"The state is at step {saved['step']:,} of a run that has skipped "
            f"{was or 'no steps'}, and up to there skip_steps has {now or 'none'}. Keep the ranges "
            f"that are past as they were, or go back to step {first:,} or earlier: for a Run, move "
            "the later checkpoints out of its folder."
        )


def _option_differences(saved: LoaderState, order: Order) -> list[str]:
    if saved["kind"] != order.kind:
        return [f"the data was {_KINDS[saved['kind']]} and is {_KINDS[order.kind]}"]
    if bool(saved["weights"]) != bool(order.weights):
        return ["weights= was passed and is not" if saved["weights"] else "weights= is new"]
    found = [
        f"{option} was {saved[option]!r} and is {getattr(order, option)!r}"
        for option in OPTIONS
        if saved[option] != getattr(order, option)
    ]
    sizes = Sizes(saved["sizes"])
    if (step := sizes.first_difference(order.sizes)) is not None and not _can_resize(saved, order):
        where = f", which differ at step {step:,} already" if step else ""
        found.append(f"global_batch_size was {sizes} and is {order.sizes}{where}")
    if not found and (blocks := order.epoch_order.blocks) is not None:
        was, now = saved["lane_size"] or None, blocks.micro_batch_size
        if was != now:
            return [f"micro_batch_size, which shuffle='blocks' depends on, was {was} and is {now}"]
    return found


def _can_resize(saved: LoaderState, order: Order) -> bool:
    """Tell whether the sizes differ in steps to come alone, and are not just two integers."""
    step = Sizes(saved["sizes"]).first_difference(order.sizes)
    has_schedule = len(saved["sizes"]) > 1 or order.has_size_dict
    return has_schedule and step is not None and step >= saved["step"]


def _extensions(saved: LoaderState, order: Order) -> list[str]:
    """Return the changes of options with which the epoch can go on, as "extend" allows."""
    was: Mapping[str, object] = saved
    found = []
    if _can_resize(saved, order):
        found.append(f"global_batch_size was {Sizes(saved['sizes'])} and is {order.sizes}")
    for name, now in sampling_options(order).items():
        if was[name] == now:
            continue
        if isinstance(now, bool):
            found.append(f"{name} was {was[name]} and is {now}")
        elif was[name] and now:
            found.append(f"{name}= has other values (its fingerprint was {was[name]} and is {now})")
        elif name == "lengths":  # An epoch cannot go on if weights come or go.
            found.append("lengths= is new" if now else "lengths= was passed and is not")
    return found


def _data_differences(saved: LoaderState, order: Order) -> list[str]:
    if saved["kind"] != order.kind or order.kind == "stream":
        return []
    if order.mixture is None:
        return _dataset_differences(saved, order.epoch_order, "the data")
    was = {
        name: each["weight"] for name, each in sorted(saved["sources"].items()) if each["weight"]
    }
    now = {source.name: source.weight for source in order.mixture.sources}
    found = [f"the source {name!r} is new" for name in now if name not in was]
    found += [f"the source {name!r} is gone" for name in was if name not in now]
    if found or tree_of(list(was.values())) != order.mixture.tree:
        before, after = (", ".join(f"{n}={w:g}" for n, w in each.items()) for each in (was, now))
        found.append(f"the weights were {before} and are {after}")
    for source in order.mixture.sources:
        if (state := saved["sources"].get(source.name)) is not None:
            found += _dataset_differences(state, source.epoch_order, f"the source {source.name!r}")
    return found


def _dataset_differences(saved: DataState, now: EpochOrder, what: str) -> list[str]:
    if saved["length"] != now.length:
        return [f"{what} had {saved['length']:,} samples and has {now.length:,} (its length)"]
    if saved["fingerprint"] != now.fingerprint:
        return [
            f"for {what}, the fingerprint was {saved['fingerprint']} and is {now.fingerprint} "
            "(other files, another selection of rows, or another fingerprint=)"
        ]
    return [f"{what} is cut into other blocks"] if _has_other_blocks(saved, now) else []


def _has_other_blocks(saved: DataState, now: EpochOrder) -> bool:
    return now.blocks is not None and saved.get("blocks") not in (None, now.blocks.digest)


def _former_reading(node: Node) -> str:
    """Return how to read these files as an earlier release did, if that gave other rows."""
    hint = former_reading(node.sources())
    return f" {hint}" if hint else ""


# Going on.


def _continued_order(saved: LoaderState, order: Order, node: Node, is_changed: bool) -> Order:
    """Return the order of a data set or stream that goes on in the middle of the saved epoch."""
    index = saved["index"]
    if order.kind == "stream":
        return order.starting_at(saved["step"] - index, saved["epoch"])
    if not (is_changed or saved["growths"]):
        # By the saved sizes: under "drop", a step's own size decides which epoch it is in.
        unbroken = Epochs(Sizes(saved["sizes"]), saved["length"], drops=order.last_batch == "drop")
        if unbroken.locate(saved["step"]) == (saved["epoch"], index):
            return order
    epoch_order = _continued(order.epoch_order, saved, node, "the data", order)
    return replace(order, epoch_order=epoch_order, first_step=saved["step"] - index)


def _from_next_epoch(saved: LoaderState, order: Order) -> Order:
    """Return the order in which the saved step begins a new epoch, of every source of a `Mix`."""
    if order.mixture is None:
        return order.starting_at(saved["step"], _next_epoch(saved))
    states = _sources_at_step(saved) if saved["kind"] == "mix" else {}
    active = []
    for source in order.mixture.sources:
        epoch = _next_epoch(states[source.name]) if source.name in states else 0
        active.append(replace(source, epoch_order=replace(source.epoch_order, first_epoch=epoch)))
    if (saved["seed"], saved["shuffle"]) != (order.seed, order.shuffle):
        # The offset of a dropped source means nothing in another shuffle, so its epoch ends too.
        for name, state in states.items():
            states[name] = {**state, "epoch": _next_epoch(state), "offset": 0, "growths": []}
    return replace(order, mixture=_mixture(active, states, saved["step"]))


def _next_epoch(saved: DataState) -> int:
    """Return the epoch after the saved one, or the saved one if none of it has been read."""
    return saved["epoch"] + 1 if saved["offset"] > 0 else saved["epoch"]


def _sources_at_step(saved: LoaderState) -> dict[str, SourceState]:
    """Return the sources of a saved `Mix` as they stand at its step."""
    sources = dict(saved["sources"])
    names = sorted(name for name, source in sources.items() if source["weight"])
    tree = tree_of([sources[name]["weight"] for name in names])
    positions = Sizes(saved["sizes"]).rows(saved["since"], saved["step"])
    for name, count in zip(names, counts(tree, positions), strict=True):
        source = sources[name]
        epochs, offset = divmod(source["offset"] + count, source["length"])
        growths = [] if epochs else source["growths"]
        epoch = source["epoch"] + epochs
        sources[name] = {**source, "epoch": epoch, "offset": offset, "growths": growths}
    return sources


def _mixture(active: list[MixSource], states: Mapping[str, SourceState], start: int) -> Mixture:
    """Return a mixture that begins at a step, and keeps the states of the sources that it lacks."""
    names = {source.name for source in active}
    inactive = {name: {**each, "weight": 0} for name, each in states.items() if name not in names}
    return Mixture(sources=tuple(active), first_step=start, inactive=inactive)


def _continued(
    epoch_order: EpochOrder, saved: DataState, node: Node, what: str, order: Order
) -> EpochOrder:
    """Return the epoch order that goes on from `saved`, if the data is the same or only longer."""
    records = list(saved["growths"])
    if differences := _dataset_differences(saved, epoch_order, what):
        has_grown = saved["length"] < epoch_order.length
        # With no more samples, the data below may have grown by rows that a filter or split drops.
        if not has_grown and (
            _has_other_blocks(saved, epoch_order)
            or _find(node, saved["length"], saved["fingerprint"]) is None
        ):
            reason = f"{differences[0]}, so it has not just grown"
            raise _cannot_extend(reason, hint=_former_reading(node))
        before = _earlier(node, saved["length"], saved["fingerprint"], what)
        _check_types(before, node, what)
        if has_grown and order.shuffle and order.weights is None and saved["offset"]:
            records.append([saved["offset"], saved["length"], saved["fingerprint"]])
    growths = []
    for offset, length, fingerprint in records:
        if (blocks := epoch_order.blocks) is not None:
            boundaries = _earlier(node, length, fingerprint, what).boundaries()
            blocks = Blocks(boundaries, blocks.batch_size, blocks.micro_batch_size)
            if length == saved["length"] and blocks.digest != saved["blocks"]:
                raise _cannot_extend(f"the old rows of {what} are cut into other blocks")
        growths.append(Growth(offset, length, fingerprint, blocks))
    return replace(epoch_order, first_epoch=saved["epoch"], growths=tuple(growths))


def _find(node: Node, length: int, fingerprint: str) -> Node | None:
    """Return the data as it was with this length and fingerprint, if it has grown from that."""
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
    """Refuse appended rows whose columns have other types than the old ones."""
    was, now = ([source.column_types() for source in each.sources()] for each in (before, node))
    if node.is_untransformed:  # Otherwise a transform may give a new source the old types.
        # A new source is compared with an old one of its own types, or else with the first.
        was += [types if types in was else was[0] for types in now[len(was) :]]
    for old, new in zip(was, now, strict=False):
        if old is not None and new is not None and old != new:
            name = next(name for name in (*old, *new) if old.get(name) != new.get(name))
            raise _cannot_extend(
                f"the new rows change a column's type in {what}: {show(name)} was "
                f"{old.get(name, 'absent')} and is {new.get(name, 'absent')}",
                "Write them with the old types",
            )


def _cannot_extend(reason: str, way_out: str = "Restore it", hint: str = "") -> ResumeError:
    return ResumeError(
        f"on_change='extend' cannot go on without repeating or losing samples: {reason}. "
        f"{way_out}, or {_NEXT_EPOCH}.{hint}"
    )
