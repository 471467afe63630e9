"""Measure samerun beside its peers, and exit 1 if a target is missed. See README.md here."""

import argparse
import importlib
import os
import sys

PIPELINES = "parquet", "jsonl", "tfrecord", "jpeg", "memory", "blocks", "packing", "blending"
PIPELINES += "sampling", "wide", "shards", "auditing"
POOLING = "pool_gains", "pool_speed", "pool_real"
REPLICATING = "diloco", "buckwild", "rps", "clients", "bfloat16"
PLANNING = "planner", "largest"
SUITES = "starting", "loading", "training", "metrics", "global_loss", *PIPELINES
SUITES += "folders", "checkpoints", "sharding", "links", "chaos", "release", "tuning", "sweeping"
SUITES += POOLING + REPLICATING + PLANNING + ("trainers",)
PACKAGES = dict.fromkeys(PIPELINES, "pipelines.") | {"sweeping": "searching."}
PACKAGES |= dict.fromkeys(POOLING, "pooling.")
PACKAGES |= dict.fromkeys(REPLICATING, "replicating.")
PACKAGES |= dict.fromkeys(PLANNING, "planning.") | {"trainers": "frameworks."}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    suites = parser.parse_args().suites or SUITES
    if unknown := set(suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    missed = False
    for suite in suites:
        for figure in importlib.import_module(PACKAGES.get(suite, "") + suite).figures():
            print(figure, flush=True)
            missed |= not figure.is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
