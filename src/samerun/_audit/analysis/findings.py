"""Runs all checks on three launches, and adds to each finding its likely cause and its fixes.

A fault that is only a consequence of another finding is not reported.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from samerun._audit.analysis import coverage, order, randomness
from samerun._audit.analysis.evidence import Evidence, Observation, gather
from samerun._audit.trace import LaunchTrace

# The causes in words, under the key of their fix in the tables below.
_CAUSES = {
    "ranks": {
        "copies on ranks": "The data is not split by rank, or ranks shuffle it differently first.",
        "replacement": "Samples are drawn with replacement, or repeated to fill the epoch.",
        "split twice": "The data is split twice, or ranks shuffle it differently first.",
    },
    "workers": {"copies on workers": "Each worker iterates over its own whole copy of the data."},
    "tail": {
        "padding": "The epoch is padded with repeats, so that the ranks have equal shares.",
        "dropped tail": "Each rank or worker drops what does not fill its last batch or share.",
    },
    "even": {"unequal shares": "Files of unequal size, or a filter, give ranks unequal shares."},
    "values": {
        "workers alike": "Workers are given one seed, or each inherits a copy of a generator.",
        "ranks alike": "Every rank sets the same seed, from which its workers get theirs.",
        "epochs alike": "Each epoch starts from the same seed, or the random values are cached.",
        "unseeded values": "A transform uses a generator that nothing seeds.",
        "values by topology": "Random numbers are seeded by rank or worker, or a transform mixes a "
        "batch's rows.",
    },
    "epoch": {"seed without epoch": "The shuffle's seed does not include the epoch."},
    "seed": {
        "unseeded order": "A shuffle has no seed, or the order is that of a set or of a race."
    },
    "order": {
        "order by topology": "The data is split among ranks or workers before it is put in order."
    },
}

_BY_SAMPLE = "np.random.default_rng([seed, epoch, index])"
_FIXES = {
    "ranks": {
        "python": "Shuffle with one seed on all ranks, then split once: items[rank::world_size].",
        "torch": "Split once, with one seed on all ranks: a DistributedSampler, or in an "
        "IterableDataset items[rank::world_size].",
        "tensorflow": "Call dataset.shard(world_size, rank) once, before any unseeded shuffle or "
        "list_files.",
        "datasets": "Call split_dataset_by_node(dataset, rank, world_size) once, and give "
        "shuffle() one seed on all ranks.",
        "webdataset": "Pass nodesplitter=wds.split_by_node, and leave resampled=False.",
        "samerun": "Give sr.Loader all of the data and one seed on all ranks, and leave world= "
        "unset: it takes this rank's share itself.",
    },
    "workers": {
        "python": "In __iter__, keep items[info.id::info.num_workers], with info from "
        "torch.utils.data.get_worker_info().",
        "webdataset": "Pass workersplitter=wds.split_by_worker.",
        "samerun": "Use sr.Loader(..., workers=workers) with no DataLoader around it.",
    },
    "tail": {
        "python": "Keep the last rows, and mask any padding out of the loss and the metrics.",
        "torch": "DistributedSampler pads, or with drop_last drops. For evaluation, give each rank "
        "range(rank, len(data), world_size) as its sampler, and leave drop_last=False.",
        "tensorflow": "Leave drop_remainder=False, or batch before shard().",
        "samerun": "Pass last_batch='pad', and mask its repeats by step.mask of loader.steps().",
    },
    "even": {
        "python": "Split samples instead of files, after any filter, and pad the shares.",
        "torch": "Filter first and use a DistributedSampler, or train inside model.join().",
        "tensorflow": "Shard records instead of files, after any filter, or use repeat().take(n).",
        "datasets": "Filter a map-style data set before splitting it, or use shards of one size.",
        "webdataset": "Write shards of one size, a multiple of ranks times workers of them, or fix "
        "the length with with_epoch(n).",
        "samerun": "Give sr.Loader all of the data, and use sr.Dataset.filter to leave rows out.",
    },
    "values": {
        "python": f"Make a generator for each sample: {_BY_SAMPLE}.",
        "torch": f"In __getitem__, draw from {_BY_SAMPLE}, with the epoch from a set_epoch method.",
        "tensorflow": "Use tf.random.stateless_* with a seed made of the epoch and the sample's "
        "index, after any cache().",
        "datasets": f"Use map(..., with_indices=True) or an id column, and draw from {_BY_SAMPLE}.",
        "webdataset": "Seed a generator for each sample, from the epoch and its __key__.",
        "samerun": "Draw from sr.rng() inside map(), not from a generator of the transform's own.",
    },
    "epoch": {
        "python": "Add a set_epoch method, and shuffle with a seed made of the seed and the epoch.",
        "torch": "Use a DistributedSampler or a set_epoch method of your own, and call set_epoch "
        "before each epoch. Persistent workers keep their old copy of the data set.",
        "tensorflow": "Pass reshuffle_each_iteration=True, and shuffle after cache().",
        "datasets": "Use to_iterable_dataset().shuffle(seed=...) and call set_epoch each epoch.",
        "webdataset": "Put the epoch into the shuffle's seed: workers forget their own count.",
        "samerun": "Pass shuffle=True, and keep one loader for all epochs.",
    },
    "seed": {
        "python": "Seed the shuffle, and sort sets and file listings.",
        "torch": "Give the sampler a seed or a seeded generator=, and sort sets and file listings.",
        "tensorflow": "Pass seed= to shuffle and list_files, and deterministic=True to map and "
        "interleave.",
        "datasets": "Pass seed= to shuffle().",
        "webdataset": "Pass seed= and detshuffle=True, and seed each shuffle().",
        "samerun": "Pass a fixed seed=, and make the data the same in every launch.",
    },
    "order": {
        "python": "Put all samples in one order, cut it into global batches, and give each rank a "
        "slice of each.",
        "torch": "Use a map-style data set, with a DistributedSampler and one seed on all ranks.",
        "tensorflow": "Shuffle with one seed first, then shard records instead of files.",
        "datasets": "Use a map-style data set and a DistributedSampler: streams split by shard.",
        "webdataset": "Its order follows the split into shards, so keep the numbers of ranks and "
        "workers fixed.",
        "samerun": "Keep the data, seed= and global_batch_size= free of the rank and its count.",
    },
}

_LOADER = "sr.Loader(data, global_batch_size=..., shuffle=True, seed=0, workers=workers)"
_WITH_SAMERUN = {
    "ranks": f"{_LOADER} gives each sample to one rank, with no sampler.",
    "workers": f"{_LOADER} splits the work itself. For an iterable, pass sr.Stream(factory).",
    "tail": "sr.Loader(..., last_batch='pad') loses nothing, and step.mask marks its padding.",
    "even": f"{_LOADER} takes the same steps on all ranks, whatever the files hold.",
    "values": "sr.Dataset(data).map(fn) seeds sr.rng() and the global generators for each sample.",
    "epoch": f"{_LOADER} has a new order each epoch, with no set_epoch.",
    "seed": f"{_LOADER} keys the order and all random numbers by its seed.",
    "order": f"{_LOADER} has the same global batches on any number of ranks and workers.",
}


@dataclass(frozen=True)
class Finding:
    code: str
    summary: str
    counts: dict[str, Any]
    example: str
    cause: str
    fix: str
    fix_with_samerun: str


def _with_advice(seen: Observation, framework: str) -> Finding:
    topic = next(topic for topic, causes in _CAUSES.items() if seen.cause in causes)
    cause, fix = _CAUSES[topic][seen.cause], _FIXES[topic].get(framework, _FIXES[topic]["python"])
    code, summary, counts, example, _ = seen
    return Finding(code, summary, counts, example, cause, fix, _WITH_SAMERUN[topic])


class Analysis(NamedTuple):
    findings: list[Finding]
    notes: list[str]
    evidence: Evidence | None


def analyse(
    first: LaunchTrace, again: LaunchTrace, reference: LaunchTrace, key: str | None
) -> Analysis:
    evidence = gather(first, again, reference, key)
    seen = [*reference.facts.notes, *first.facts.notes, *_observations(first, again, evidence)]
    findings = [_with_advice(s, first.facts.framework) for s in seen if isinstance(s, Observation)]
    return Analysis(findings, list(dict.fromkeys(s for s in seen if isinstance(s, str))), evidence)


def diagnose(failed: LaunchTrace) -> Analysis | None:
    """Explain a launch that failed or hung by its uneven steps, if it has any."""
    for seen in coverage.uneven_steps(failed):
        # Any other failure is the loader's own error, and the uneven steps only follow from it.
        if any(word in str(failed.failure) for word in ("timed out", "distributed", "gloo")):
            note = "A rank then hung, or failed in a collective, so nothing else was checked."
            return Analysis([_with_advice(seen, failed.facts.framework)], [note], None)
    return None


def _observations(
    first: LaunchTrace, again: LaunchTrace, evidence: Evidence
) -> Iterator[Observation | str]:
    """Yield the faults that were seen, and as text the notes on what could not be decided."""
    endings = {share.ending for epoch in evidence.epochs for share in epoch.ranks}
    if not evidence.is_complete:
        limit = "the timeout" if "time" in endings else "the limit on steps"
        yield f"The audit was cut short by {limit}, so it cannot tell whether samples are missing."
    counted = list(coverage.duplicates_and_missing(evidence))
    yield from counted
    yield from [*coverage.uneven_steps(first), *coverage.uneven_steps(again)][:1]
    repeated = list(randomness.repeated_randomness(evidence))
    yield from repeated
    yield from order.same_order(evidence)
    yield from order.not_reproducible(evidence)
    if any(isinstance(s, Observation) and s.cause not in _CAUSES["tail"] for s in counted):
        yield "Batches were not compared with those of one rank: correct the split first."
    elif evidence.anchor is not None or not repeated:
        yield from order.depends_on_topology(evidence, values_too=not repeated)
