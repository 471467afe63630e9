"""Checks that an epoch holds each sample once, and gives each rank the same number of steps."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from samerun._audit.analysis.evidence import Epoch, Evidence, Observation, listed, who
from samerun._audit.trace import Array, LaunchTrace

_MIN_ROWS = 16


def uneven_steps(launch: LaunchTrace) -> Iterator[Observation]:
    """Yield each epoch that one rank has finished while another went on."""
    for epoch, shares in enumerate(launch.epochs):
        steps = [len(share.steps) for share in shares]
        # A rank that was stopped had already fetched one more batch.
        reached = [len(s.steps) + (s.ending in ("steps", "time")) for s in shares]
        ended = [len(share.steps) for share in shares if share.ending == "complete"]
        if ended and min(ended) < max(reached):
            short, long = reached.index(min(ended)), reached.index(max(reached))
            each = [
                f"rank {rank} takes {'' if share.ending == 'complete' else 'at least '}{count:,}"
                for rank, (share, count) in enumerate(zip(shares, reached, strict=True))
            ]
            yield Observation(
                "uneven-steps",
                f"The ranks take different numbers of steps in epoch {epoch}: {listed(each)}.",
                {"epoch": epoch, "steps": steps},
                f"At step {min(ended):,}, rank {long} has a batch and rank {short} has none, so "
                f"rank {long} would wait for it in the next collective.",
                "unequal shares",
            )


def surplus(evidence: Evidence, epoch: Epoch) -> Array:
    """Return which rows repeat a sample more often than the data does."""
    ids = epoch.values(evidence.key)
    allowed = np.ones(len(ids), np.int64)
    for reference in evidence.reference:
        allowed = np.maximum(allowed, _counts_in(reference.values(evidence.key), ids))
    return np.asarray(_occurrence(ids) >= allowed)


def duplicates_and_missing(evidence: Evidence) -> Iterator[Observation | str]:
    if evidence.key is None and evidence.varies:
        hint = f" (perhaps --key {evidence.anchor})" if evidence.anchor else ""
        yield (
            "Duplicate and missing samples cannot be decided: the rows differ from one pass to the "
            "next, as they do under augmentation. Name a column that identifies a sample with "
            f"--key{hint}."
        )
        return
    if not evidence.is_stable(evidence.key):  # The reference has not shown all the samples.
        if evidence.is_complete:
            yield (
                "Missing samples cannot be decided: the keys differ from one pass to the next, as "
                "they do when an epoch is a random sample of the data."
            )
        yield from _duplicates_in_part(evidence)
        return
    # If the data has duplicates, a few repeats may be of rows that the reference dropped.
    ids = [np.sort(epoch.values(evidence.key)) for epoch in evidence.reference]
    drops = evidence.facts.drops_last or not np.array_equal(ids[0], ids[-1])
    duplicates, missing = [], []
    for number, epoch in enumerate(evidence.first):
        extra = surplus(evidence, epoch)
        if drops and _repeats(ids[0]) and extra.sum() <= evidence.droppable:
            extra[:] = False
        if extra.any():
            duplicates.append(_duplicates(evidence, number, extra))
        lost = min(map(len, evidence.reference)) - int((~extra).sum())
        if lost > 0 and evidence.is_complete:
            missing.append(_missing(evidence, number, lost))
    yield from duplicates[:1] + missing[:1]


def _duplicates_in_part(evidence: Evidence) -> Iterator[Observation]:
    """If the reference saw only part of the data, report a launch with far more repeats than it."""
    ids, alone = (e[0].values(evidence.key) for e in (evidence.first, evidence.reference))
    common = min(len(ids), len(alone))
    is_repeat = _occurrence(ids) > 0
    own = np.flatnonzero(_occurrence(alone) > 0)
    fresh = min(common, own[0]) if len(own) else common  # rows before the data first repeats
    repeats = _repeats(alone[:common])
    extra = int(is_repeat[:common].sum()) - repeats
    is_long = fresh >= (_MIN_ROWS if len(own) else 4)
    if is_long and is_repeat[:fresh].sum() >= fresh / 3:
        yield _duplicates(evidence, 0, is_repeat & (np.arange(len(ids)) < fresh))
    elif extra > common / 10 and extra > 4 * math.sqrt(extra + 2 * repeats):  # more than chance
        is_repeat[np.flatnonzero(is_repeat)[extra:]] = False
        yield _duplicates(evidence, 0, is_repeat)


def _duplicates(evidence: Evidence, number: int, extra: Array) -> Observation:
    epoch = evidence.first[number]
    ids, rows = epoch.values(evidence.key), np.flatnonzero(extra)
    values, firsts = np.unique(ids, return_index=True)
    originals = firsts[np.searchsorted(values, ids[rows])]
    producers = zip(epoch.producers(originals), epoch.producers(rows), strict=True)
    pairs = Counter((min(pair), max(pair)) for pair in producers)
    between = []
    for (a, b), count in pairs.most_common():
        where = f"within {who(*a)}" if a == b else f"between {who(*a)} and {who(*b)}"
        between.append(f"{where} ({count:,})")
    is_in_last_step = (epoch.step[rows] == epoch.step[-1]).all()
    if epoch.is_complete and len(rows) < len(epoch.ranks) and is_in_last_step:
        cause = "padding"
    elif any(a[0] != b[0] for a, b in pairs):
        cause = "copies on ranks"
    else:
        cause = "copies on workers" if any(a != b for a, b in pairs) else "replacement"
    samples = len(np.unique(ids[rows]))
    return Observation(
        "duplicate-samples",
        f"{len(rows):,} of the {len(ids):,} rows of epoch {number} repeat a sample more often "
        f"than the data does: {listed(between)}.",
        {"epoch": number, "rows": len(ids), "duplicates": len(rows), "samples": samples},
        f"Sample {epoch.labels[rows[0]]} came from {epoch.origin(originals[0])}, and again from "
        f"{epoch.origin(rows[0])}.",
        cause,
    )


def _missing(evidence: Evidence, number: int, lost: int) -> Observation:
    epoch, reference = evidence.first[number], evidence.reference[0]
    known = reference.values(evidence.key)
    row = int(np.argmax(_occurrence(known) >= _counts_in(epoch.values(evidence.key), known)))
    is_tail = lost < np.bincount(epoch.step, minlength=1).max()
    return Observation(
        "missing-samples",
        f"{lost:,} of the {len(known):,} samples that one rank delivers reach none of the "
        f"{len(epoch.ranks)} ranks in epoch {number}.",
        {"epoch": number, "samples": len(known), "missing": lost},
        f"No rank has sample {reference.labels[row]}, which one rank alone delivers at step "
        f"{reference.step[row]:,}.",
        "dropped tail" if is_tail and len(epoch) < len(known) else "split twice",
    )


def _repeats(ids: Array) -> int:
    return len(ids) - len(np.unique(ids))


def _counts_in(pool: Array, ids: Array) -> Array:
    pool = np.sort(pool)
    return np.asarray(np.searchsorted(pool, ids, "right") - np.searchsorted(pool, ids, "left"))


def _occurrence(ids: Array) -> Array:
    """Return for each row how many earlier rows have the same id."""
    order = np.argsort(ids, kind="stable")
    earlier = np.empty(len(ids), np.int64)
    earlier[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return earlier
