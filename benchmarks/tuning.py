"""How good a winner each search finds, on tables of recorded learning curves.

Each search gets the steps of 40 full trials, and 8 workers. The figure is the winner's rank in its
table by the last validation loss, as a geometric mean over the tables and the seeds. 1 is best.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from searching.curves import read_tables
from searching.searches import FULL_TRIALS, by_optuna, by_samerun

from samerun._storage.threads import core_count

from measure import Figure

SEARCHES = "hypertune", "asha", "random", "optuna"
SEEDS = 10
BUDGETS = np.arange(1, 4 * FULL_TRIALS + 1) / 4  # in full trials


def leaders_ranks(search, table, seed, hides_rows):
    """Return the rank of the search's leader at each of the budgets."""
    if search == "optuna":
        history = by_optuna(table, seed)
    else:
        history = by_samerun(table, search, seed, hides_rows)
    spent, rows = zip(*history, strict=True)
    ranks = np.array([len(table.points), *map(table.rank, rows)])  # the worst, before any result
    return ranks[np.searchsorted(spent, BUDGETS * table.steps, "right")]


def compare(tables, seeds, hides_rows=False):
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    runs = list(itertools.product(SEARCHES, tables, seeds, [hides_rows]))
    with ProcessPoolExecutor(core_count(), multiprocessing.get_context("spawn")) as pool:
        ranks = list(pool.map(leaders_ranks, *zip(*runs, strict=True)))
    logs = np.log(ranks).reshape(len(SEARCHES), len(tables), len(seeds), len(BUDGETS))
    means = dict(zip(SEARCHES, np.exp(logs.mean((1, 2))), strict=True))
    finals = np.exp(logs[..., -1].mean(2))

    def times_sooner(other):
        """Compare the budgets from which each stays at or below the other's final rank."""
        ours, theirs = (means[search] <= means[other][-1] for search in ("hypertune", other))
        return _budget_to_stay(theirs) / _budget_to_stay(ours) if ours[-1] else None

    return {search: means[search][-1] for search in SEARCHES} | {
        "hypertune_times_sooner": {other: times_sooner(other) for other in SEARCHES[1:]},
        "by_table": {
            table.name: dict(zip(SEARCHES, finals[:, index], strict=True))
            for index, table in enumerate(tables)
        },
        "by_budget": {
            budget: {search: means[search][BUDGETS.searchsorted(budget)] for search in SEARCHES}
            for budget in (10, 20, 30, 40)
        },
        "seeds": list(seeds),
    }


def _budget_to_stay(is_reached):
    return BUDGETS[np.flatnonzero(~is_reached).max(initial=-1) + 1]


def figures_of(found):
    best_other = min(found[other] for other in SEARCHES[1:])
    yield Figure("the winner's rank, hypertune", found["hypertune"], "", at_most=2.0)
    for other, sooner in found["hypertune_times_sooner"].items():
        detail = f"hypertune is there {sooner:.1f} times as soon" if sooner else ""
        yield Figure(f"the winner's rank, {other}", found[other], "", detail=detail)
    yield Figure("hypertune's over the best other", found["hypertune"] / best_other, "x", None, 1.0)


def figures():
    folder = Path(os.environ.get("SAMERUN_SAMPLE_FILES", ""), "curves/taskset")
    if folder.is_dir():
        yield from figures_of(compare(read_tables(folder), range(SEEDS)))
    else:
        print("tuning needs curves/taskset in SAMERUN_SAMPLE_FILES.", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--curves", metavar="FOLDER", required=True, help="CSV files, with a row for each setting")
    add("--json", action="store_true", help="print one JSON object")
    add("--curve", metavar="NAME", default="valid", help="use the columns NAME_0, NAME_1, ...")
    add("--maximize", action="store_true", help="more is better in those columns")
    add("--first-seed", metavar="N", type=int, default=0, help=f"of the {SEEDS} (default: 0)")
    add("--hide-rows", action="store_true", help="have Hyper-Tune propose points, as Optuna does")
    args = parser.parse_args()
    try:
        tables = read_tables(args.curves, args.curve, maximize=args.maximize)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    found = compare(tables, range(args.first_seed, args.first_seed + SEEDS), args.hide_rows)
    print(json.dumps(found, indent=2) if args.json else "\n".join(map(str, figures_of(found))))


if __name__ == "__main__":
    main()
