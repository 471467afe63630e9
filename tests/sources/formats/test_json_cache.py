"""JSON rows are the same whether they come from decoded blocks or are parsed in place."""

import gzip
import json
import os
import random
import shutil

import numpy as np
import pytest

import samerun as sr
from samerun._sources.files import format as file_format
from samerun._sources.files.options import Options
from samerun._sources.formats.json import by_arrow, jsonl, source
from samerun._sources.opening import open_files

SMALL = ["0", "-0", "7", "-12", "9007199254740992"]
FLOATS = [*SMALL, "0.1", "-0.0", "1E2", "5e-324", "1e-400", "0.1234567890123456789012", "NaN"]
TEXTS = [
    '""',
    '"a"',
    '"é😀"',
    r'"\u00e9\ud83d\ude00\n\\\"\u0000\/"',
    '"2020-01-01"',
    f'"{"x" * 40}"',
]
# Each kind of column, as the ways in which its values are spelt.
KINDS = [
    SMALL,
    ["1", "-9223372036854775808", "9223372036854775807"],
    ["1", "18446744073709551615"],
    ["1", "-123456789012345678901234567890"],
    FLOATS,
    FLOATS[2:],
    [
        "0.5",
        "-Infinity",
        "Infinity",
        "2.2250738585072011e-308",
        "1.00000000000000011102230246251566",
    ],
    ["0.5", "1e400"],
    ["null"],
    ["[]"],
    ["[]", "[1]", "[null, -0]", "[-9223372036854775808, 2, 3]"],
    ["[]", "[null]", *(f"[{text}, null]" for text in TEXTS)],
    ["[1]", "[1, 18446744073709551615]"],
    ["[1]", "[1.0, 2]"],
    ['{"t": ["a"], "e": {"u": []}}', '{"e": {"u": [1]}, "t": []}'],
    ["{}"],
    ["true", "false"],
    TEXTS,
    ["[1, 2]", "[-0, 3]"],
    ["[[1, 0.5]]", "[[-0.0, 2]]", "[[NaN, 1e3]]"],
    ["[true, false]", "[false, false]"],
    ['{"a": 1, "b": {"c": "x"}}', '{"b": {"c": ""}, "a": 2.5}'],
    ['{"a": null, "b": [1]}', '{"a": 3, "b": [2]}'],
    ["[]", "[1, 2.0]", '[{"b": NaN, "a": "\\ud800"}, {"a": null}]', '{"k": 1}', "1", "1.0"],
]
# Most of these look well-formed to the regular expression that indexing uses.
ODD = [
    lambda line: line + b",",
    lambda line: line + b"\f",
    lambda line: b"\f" + line,
    lambda line: b" " + line + b"\t",
    lambda line: b"\xef\xbb\xbf" + line,
    lambda line: line[:-1] + b",}",
    lambda line: line[:-1],
    lambda line: line + line,
    lambda line: line + b" " + line,
    lambda line: line.replace(b'"id"', rb'"\u0069d"'),
    lambda line: line.replace(b'"id": ', b'"id": -'),
    lambda line: b"null",
    lambda line: line.replace(b", ", b" ", 1),
    lambda line: line.replace(b'"id": ', b'"id": 0'),
    lambda line: line.replace(b'"id": ', b'"id": 5, "id": '),
    *(
        lambda line, text=text: line.replace(b"$", text)
        for text in (
            rb"\ud800",
            rb"\udc00",
            rb"\ud800\u0041",
            rb"\x",
            b"\t",
            b"\xff",
            b"\xed\xa0\x80",
        )
    ),
]


def random_case(seed, folder):
    """Write one or two files, and return their paths, their lines and options to read them with."""
    rng = random.Random(seed)
    gaps = [[], [], ["null"], [None]]
    kinds = {f"c{i}": rng.choice(KINDS) + rng.choice(gaps) for i in range(rng.randrange(4))}
    lines = []
    for i in range(200):
        cells = [("id", i), ("text", f'"éé {"y" * rng.randrange(40)}$"')]
        cells += [(name, rng.choice(spellings)) for name, spellings in kinds.items()]
        if seed % 5 == 0:
            rng.shuffle(cells)
        lines.append(f"{{{', '.join(f'{json.dumps(k)}: {v}' for k, v in cells if v is not None)}}}")
    lines = [line.encode() for line in lines]
    for row in rng.choice([[], [150], [199], [90, 91]]):
        lines[row] = rng.choice(ODD)(lines[row])
    ending, pack = rng.choice([b"\n", b"\r\n", b"\n\n"]), rng.choice([bytes, bytes, gzip.compress])
    parts = rng.choice([[lines], [lines[:20], lines[20:]]])
    paths = [folder / f"{seed}-{n}.jsonl" for n in range(len(parts))]
    for path, part in zip(paths, parts, strict=True):
        path.write_bytes(pack(ending.join(part)))
    columns = rng.choice([None, None, [*kinds, "id"], ["text"]])
    return (
        paths,
        lines,
        {"columns": columns, "fill": rng.choice([{}] * 5 + [{"id": -1}]) if not columns else {}},
    )


def exact(value):
    """Return something that is equal only for equal types, bits and orders of keys."""
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes(), value.flags.writeable
    if isinstance(value, dict):
        return [(key, exact(each)) for key, each in value.items()]
    return [type(value), *map(exact, value)] if isinstance(value, list) else ascii(value)


def everything(files):
    """Return batches, samples and errors, from enough passes for all blocks to be decoded."""
    results = []
    for ids in np.random.default_rng(0).permutation(400).reshape(-1, 16) % 200:
        for read in files.batch, files.samples:
            try:
                results.append(exact(read(ids)))
            except sr.SampleError as error:
                results.append(str(error))
    return results


def as_stdlib_reads(line, like):
    row = json.loads(line.decode("utf-8-sig"))

    def typed(value, sample):  # A column of floats has floats for its integers too.
        if isinstance(value, dict):
            return {key: typed(each, sample[key]) for key, each in value.items()}
        return float(value) if type(value) is int and type(sample) is float else value

    return {name: typed(row.get(name), like[name]) for name in like}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(file_format, "BLOCK_BYTES", 8192)
    monkeypatch.setattr(source, "_ROWS_A_BLOCK", 0.01)
    monkeypatch.setattr(jsonl, "_FILTERED_BYTES", 0)


@pytest.fixture
def parsed(monkeypatch):
    """The number of rows in each read in place."""
    counts, read = [], source.RecordSource.gather_stored
    counted = lambda self, ids: counts.append(len(ids)) or read(self, ids)  # noqa: E731
    monkeypatch.setattr(source.RecordSource, "gather_stored", counted)
    return counts


def test_decoded_blocks_give_what_parsing_gives(tmp_path, monkeypatch, small_blocks):
    by_arrow_results, read_leaves = set(), by_arrow.read_leaves

    def spy(*arguments):
        table = read_leaves(*arguments)
        by_arrow_results.add(table is None)
        return table

    monkeypatch.setattr(by_arrow, "read_leaves", spy)
    for seed in range(16 * int(os.environ.get("SAMERUN_FUZZ", "1"))):
        paths, lines, options = random_case(seed, tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(source, "_MOST_EXPANSION", 0)
            expected = everything(open_files(paths, None, Options.checked(**options)))
        files = open_files(paths, None, Options.checked(**options))
        assert everything(files) == expected, seed
        for row in 0, 90, 91, 150, 199:
            try:
                [sample] = files.samples(np.array([row]))
            except sr.SampleError:
                with pytest.raises((ValueError, AttributeError)):
                    json.loads(lines[row].decode("utf-8-sig")).keys()
            else:
                assert exact(sample) == exact(as_stdlib_reads(lines[row], sample)), seed
    assert by_arrow_results == {True, False}


@pytest.mark.parametrize(
    ("first", "second", "is_cached"),
    [
        ([["a"], []], [[None, "b"], None], True),
        ([[1, 2]], [[], [3]], True),
        ([[]], [["2020-01-01"]], True),
        ([None], [[1], []], True),
        ([[1], []], [["a"]], False),
        ([[1], []], [[1.0]], False),
        ([[1], []], [[True], []], False),
        ([[1] * 50, []], [[1], []], False),
        ([[{"a": 1}], []], [[{"a": 2}]], False),
    ],
)
def test_only_short_lists_of_text_or_integers_are_decoded(
    tmp_path, small_blocks, cache_folder, first, second, is_cached
):
    for name, values in ("a", first), ("b", second):
        lines = (json.dumps({"v": value, "text": "x" * 20}) + "\n" for value in values * 100)
        (tmp_path / f"{name}.jsonl").write_text("".join(lines))
    files = open_files(sorted(tmp_path.glob("*.jsonl")), None, Options())
    for _ in range(2):
        assert exact(files.batch(np.arange(files.length))["v"]) == exact(first * 100 + second * 100)
    assert bool(blocks_in(cache_folder)) == is_cached


@pytest.mark.parametrize("odd", range(len(ODD)))
def test_an_odd_last_line_is_read_as_in_place(tmp_path, monkeypatch, small_blocks, odd):
    lines = [b'{"id": %d, "text": "\xc3\xa9\xc3\xa9 %b$"}' % (i, b"y" * 30) for i in range(200)]
    (tmp_path / "a.jsonl").write_bytes(b"\n".join([*lines[:-1], ODD[odd](lines[-1])]))
    found = everything(open_files(tmp_path / "a.jsonl", None, Options()))
    monkeypatch.setattr(source, "_MOST_EXPANSION", 0)
    assert found == everything(open_files(tmp_path / "a.jsonl", None, Options()))


ROWS = [{"id": i, "text": f"é {i}" * 9, "tags": [i] * (i % 3)} for i in range(1000)]


@pytest.fixture
def path(tmp_path, small_blocks):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return tmp_path / "a.jsonl"


def epoch(loader, during=lambda step: None):
    """Check a pass over `ROWS`."""
    seen = []
    for step, batch in enumerate(loader):
        seen += zip(batch["id"].tolist(), batch["text"], batch["tags"], strict=True)
        during(step)
    assert sorted(seen) == [tuple(row.values()) for row in ROWS]


def loader_of(path, **options):
    return sr.Loader(sr.read(path), global_batch_size=20, shuffle=True, **options)


def blocks_in(cache_folder):
    return list(cache_folder.rglob("*.block"))


def test_later_epochs_and_later_runs_parse_nothing(path, parsed):
    loader = loader_of(path)
    epoch(loader)
    assert 30 <= sum(parsed) < 1000
    parsed.clear()
    epoch(loader)
    epoch(loader_of(path))
    assert sr.read(path)[5] == ROWS[5]
    assert not parsed


def test_workers_share_the_blocks(path, parsed):
    epoch(loader := loader_of(path, workers=2))
    epoch(loader)
    loader.close()
    parsed.clear()
    epoch(loader_of(path))
    assert not parsed


def test_a_short_run_decodes_nothing(path, cache_folder):
    assert len(list(loader_of(path).steps(until=1))) == 1
    assert not blocks_in(cache_folder)


def test_a_few_rows_from_many_blocks_are_read_in_place(path, cache_folder, monkeypatch):
    monkeypatch.setattr(source, "_ROWS_A_BLOCK", 32)
    data = sr.read(path).map(dict)
    epoch(sr.Loader(data, global_batch_size=100, shuffle=True))
    assert not blocks_in(cache_folder)
    for _ in range(2):
        epoch(sr.Loader(data, global_batch_size=200, shuffle=False))
    assert blocks_in(cache_folder)


def test_an_array_is_not_even_tried(tmp_path, monkeypatch):
    (tmp_path / "a.json").write_text(json.dumps(ROWS))
    monkeypatch.setattr(by_arrow, "read_leaves", lambda *_: pytest.fail("It was decoded."))
    epoch(loader_of(tmp_path / "a.json"))


def test_a_small_file_goes_through_the_cache(tmp_path, parsed):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"id": {i}}}\n' for i in range(500)))
    loader = sr.Loader(sr.read(tmp_path / "a.jsonl"), global_batch_size=100, shuffle=False)
    for _ in range(2):
        parsed.clear()
        assert np.concatenate([batch["id"] for batch in loader]).tolist() == list(range(500))
    assert not parsed


def test_data_that_does_not_fit_is_read_in_place(path, cache_folder, monkeypatch):
    monkeypatch.setenv("SAMERUN_CACHE_SIZE", str(2 * path.stat().st_size))
    epoch(loader_of(path))
    assert not blocks_in(cache_folder)


@pytest.mark.parametrize("at", [8, 30])
def test_evicted_and_damaged_blocks_change_no_row(path, cache_folder, at):
    def harm(step):
        if step == at:
            for block in blocks_in(cache_folder):
                block.unlink()
                block.write_bytes(b"damaged" * 9)

    loader = loader_of(path)
    epoch(loader, harm)
    epoch(loader)
    epoch(loader_of(path))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_cache_that_is_removed_midway_changes_no_row(path, cache_folder, workers):
    def remove(step):
        if step % 10 == 1:
            shutil.rmtree(cache_folder, ignore_errors=True)

    loader = loader_of(path, workers=workers)
    epoch(loader, remove)
    epoch(loader, remove)
    loader.close()


def test_a_cache_that_cannot_be_written_is_tried_once(path, monkeypatch):
    calls = []

    def fail(*_):
        calls.append(1)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(jsonl.JsonLines, "decode", fail)
    epoch(loader := loader_of(path))
    epoch(loader)
    assert 1 <= len(calls) <= 4  # one for each thread


def test_a_changed_file_is_noticed_though_its_rows_are_cached(path, parsed):
    epoch(loader := loader_of(path))
    with path.open("a") as file:
        file.write("{}\n")
    parsed.clear()
    with pytest.raises(OSError, match="has changed"):
        next(iter(loader))
    assert not parsed
