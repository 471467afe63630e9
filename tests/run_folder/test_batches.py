"""A journal read in batches of columns is the journal read line by line. No torch."""

import json
import math
import random

import pytest

import samerun as sr
from samerun._cli import main
from samerun._journal import (
    Event,
    Journal,
    LogLine,
    StepLine,
    batches,
    read_all,
    scanning,
    step_line,
)
from samerun._run_folder.history import points_of

from journals import write_run

NUMBERS = [0.1 + 0.2, -0.0, 0, 7, -3e-07, 1e22, 1.7e308, 5e-324, 2**53 + 1, "nan", "inf", "-inf"]
NAMES = ["a", "b c", "é", "😀", "x:y", "p,q", '"', "}", "", "loss", "gradient_norm"]


def made_up_lines(draw):
    yield {"event": "start", "format": 1, "at_step": 0}
    for step in sorted(draw.choices(range(30), k=30)):
        line = {"step": step, "epoch": 0, "loss": draw.choice(NUMBERS), "world_size": 2}
        line |= {"samples": "0f", "data": draw.choice(["", "ab", "ab", '"é']), "gradient": "c"}
        optional = dict.fromkeys(["learning_rate", "gradient_norm"], draw.choice(NUMBERS))
        optional["learning_rates"] = {"optimizer": [0.5, None]}
        yield line | {key: value for key, value in optional.items() if draw.random() < 0.5}
        values = {name: draw.choice(NUMBERS) for name in draw.sample(NAMES, draw.randrange(4))}
        yield {"step": draw.randrange(30), "event": "log", "values": values}
        if draw.random() < 0.2:
            yield {"event": draw.choice(["checkpoint", "unknown"]), "at_step": step}


def collected(entries):
    """Return the steps and events as text, and then the error, if any."""
    found = []
    try:
        for entry in entries:
            if isinstance(entry, StepLine | Event):
                found.append(repr(entry[:7]))
    except ValueError as error:
        found.append(error.args)
    return found


def unbatched(path):
    for batch in batches.read_batches(path):
        pairs = zip(batch.steps, batch.digests, strict=True)
        steps = {row["line"]: step_line(row, digests) for row, digests in pairs}
        yield from (entry for _, entry in sorted((steps | batch.events).items()))


def plain_history(path):
    rows, names = {}, {"loss": None}
    for line in read_all(path):
        if not isinstance(line, Event):
            row = rows.setdefault(line.step, {})
            for name, value, replaces in points_of(line):
                names[name] = None
                row[name] = value if replaces else row.get(name, value)
    steps = sorted(rows)
    return {"step": steps} | {name: [rows[step].get(name) for step in steps] for name in names}


@pytest.mark.parametrize("batch_bytes", [2500, 1 << 20])
def test_any_journal_has_the_same_entries_errors_and_history(tmp_path, monkeypatch, batch_bytes):
    monkeypatch.setattr(batches, "BATCH_BYTES", batch_bytes)
    path, draw, damaged = tmp_path / "journal.jsonl", random.Random(batch_bytes), 0
    for _ in range(25):
        lines = (line | {"time": 1.5} for line in made_up_lines(draw))
        text = "".join(json.dumps(x, sort_keys=draw.random() < 0.1) + "\n" for x in lines)
        at, typo = draw.randrange(len(text)), draw.choice(["", "", *'09-.,:"\n\\e '])
        path.write_text(text[:at] + typo + text[at : len(text) - draw.randrange(3)])
        expected = collected(read_all(path))
        assert collected(unbatched(path)) == expected
        if isinstance(expected[-1], tuple):
            damaged += 1
        else:
            ours, plain = sr.history(path).to_pydict(), plain_history(path)
            assert repr(sorted(ours.items())) == repr(sorted(plain.items()))
    assert 3 < damaged < 22


def test_no_line_of_a_run_but_an_event_is_parsed_by_itself(tmp_path):
    journal = Journal(tmp_path)
    for loss in (2.5, 1e-05, math.nan):
        line = StepLine(3, 0, loss, 2, "0f", "1e", "2d", None, 0.1, -math.inf)
        journal.step(line, {"optimizer": [0.1, None], "extras.d": [math.nan]})
        journal.log(LogLine(3, {"val/é 1": loss, "b": 0.0}))
    journal.event("end", at_step=4)
    journal.close()
    assert list(scanning.scan(journal.path.read_bytes()).other_lines) == [6]


@pytest.mark.parametrize("number", ["-0", "01", "1.", ".5", "+1", "1e999", "NaN", '"1"', "9" * 400])
def test_a_number_that_arrow_reads_otherwise_than_json_is_left_to_the_parser(number):
    line = f'{{"step": 0, "event": "log", "values": {{"a": {number}}}, "time": 1.5}}\n'.encode()
    assert scanning.scan(line).other_lines == {0: line}


@pytest.mark.parametrize("parting", [0, 7, 8, 20, 39])
def test_diff_and_show_see_across_batches_and_restarts(tmp_path, monkeypatch, capsys, parting):
    monkeypatch.setattr(batches, "BATCH_BYTES", 1000)
    losses = [math.nan if step == parting else 1.0 for step in range(45)]
    a = write_run(tmp_path / "a", [1.0] * 40, ranks={0: 1, 13: 2})
    b = write_run(tmp_path / "b", losses, ranks={0: 4, 20: 3})
    short = write_run(tmp_path / "short", [1.0] * (parting + 1))

    def report(*words):
        main([*map(str, words), "--json"])
        return json.loads(capsys.readouterr().out)

    parted, uneven, shown = report("diff", a, b), report("diff", short, a), report("show", b)
    assert (parted["equal_steps"], parted["difference"]["step"]) == (parting, parting)
    assert (uneven["equal_steps"], uneven["only_in_b"]) == (parting + 1, 39 - parting)
    assert [list(span.values()) for span in shown["world_sizes"]] == [[4, 0, 19], [3, 20, 44]]
    assert [note["at_step"] for note in shown["notes"]] == [parting]
