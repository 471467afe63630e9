"""The trials for other tools: as a table, or as an Optuna study. Both come from the log alone."""

from __future__ import annotations

import contextlib
import math
import sqlite3
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from samerun._run_folder.arguments import published
from samerun._storage.atomic import replacing
from samerun._sweep.log import DecisionLog
from samerun._sweep.space import Choices, Range, typed
from samerun._sweep.state import State, Trial
from samerun._sweep.tuners.tpe import distributions, load_optuna, optuna_params

TABLE_WRITERS = {".csv": pyarrow.csv.write_csv, ".parquet": pyarrow.parquet.write_table}
_COLUMNS = {"number": "int64", "state": "utf8", "steps": "int64", "value": "f8", "error": "utf8"}
_OPTUNA_STATES = {"finished": "COMPLETE", "paused": "PRUNED", "open": "RUNNING"}
_MARK = "samerun_sweep"  # the user attribute that holds the sweep's id


def row_of(state: State, trial: Trial) -> dict[str, Any]:
    last = trial.last
    return {
        "number": trial.number,
        "params": {name: typed(text) for name, text in trial.params.items()},
        "steps": last.steps if last else 0,
        "value": last.value if last and math.isfinite(last.value) else None,
        "state": state.status(trial),
        "error": _encodable(last.error) if last and last.error else None,
    }


def write_table(state: State, path: Path) -> None:
    """Write a row for each trial. The path's suffix is one of `TABLE_WRITERS`."""
    rows = [row_of(state, trial) for trial in state.trials]
    columns = {name: pa.array([row[name] for row in rows], kind) for name, kind in _COLUMNS.items()}
    for name, each in state.options.space.ranges.items():
        texts = [_encodable(trial.params[name]) for trial in state.trials]
        columns[f"params_{name}"] = pa.array(texts, "string")
        if _may_be_typed(each):
            with contextlib.suppress(pa.ArrowException, OverflowError):  # No type holds them all.
                columns[f"params_{name}"] = pa.array(list(map(typed, texts)))
    with replacing(path) as draft, draft.open("wb") as file:
        TABLE_WRITERS[path.suffix.lower()](pa.table(columns), file)


def write_study(log: DecisionLog, target: Path | str) -> None:
    """Write a study named after the folder, to a SQLite file or to a storage's URL.

    It replaces only an earlier export of this sweep, to which nobody has added trials.
    """
    optuna, name = load_optuna("--optuna"), log.folder.resolve().name
    # Not every path can be written as a URL.
    of_file = {"url": "sqlite://", "engine_kwargs": {"creator": lambda: sqlite3.connect(target)}}
    try:
        storage = optuna.storages.RDBStorage(
            **of_file if isinstance(target, Path) else {"url": target}
        )
        with contextlib.ExitStack() as stack:
            stack.callback(storage.engine.dispose)
            _replace_study(optuna, log, study_name=name, storage=storage)
    except Exception as error:  # SQLAlchemy and each database's driver have their own kinds.
        shown, cause = published([str(target)])["script"], str(error).partition("\n")[0]
        raise ValueError(
            f"The study {name!r} cannot be written to {shown}: {cause.rstrip('.')}. Pass --optuna "
            "a new file, or the URL of another storage."
        ) from None


def _replace_study(optuna: Any, log: DecisionLog, **where: Any) -> None:
    state, space = log.state, log.state.options.space
    if where["study_name"] in optuna.get_all_study_names(where["storage"]):
        old = optuna.load_study(**where)
        if any(each.user_attrs.get(_MARK) != log.origin.id for each in (old, *old.trials)):
            raise ValueError("it has a study of that name with other work in it")
        optuna.delete_study(**where)
    direction = "maximize" if state.options.maximize else "minimize"
    study = optuna.create_study(direction=direction, **where)
    study.set_user_attr(_MARK, log.origin.id)
    lists = {
        n: r.texts for n, r in space.ranges.items() if isinstance(r, Choices) and _may_be_typed(r)
    }
    categorical = optuna.distributions.CategoricalDistribution
    ranges = distributions(space) | {n: categorical(list(map(typed, lists[n]))) for n in lists}
    for trial in state.trials:
        row = row_of(state, trial)
        status = _OPTUNA_STATES.get(row["state"], "FAIL")
        exported = optuna.trial.create_trial(
            state=optuna.trial.TrialState[status],
            value=None if status == "RUNNING" else row["value"],
            params=optuna_params(space, trial.params) | {n: row["params"][n] for n in lists},
            distributions=ranges,
            intermediate_values={r.steps: r.value for r in trial.results.values() if not r.error},
            user_attrs={_MARK: log.origin.id, "error": row["error"]},
        )
        study.add_trial(exported)


def _may_be_typed(each: Range) -> bool:
    """Say whether a range's values stay apart as numbers, which 3.1 and 3.10 do not."""
    return not isinstance(each, Choices) or len(set(map(typed, each.texts))) == len(each.texts)


def _encodable(text: str) -> str:
    """Spell out the bytes that were not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
