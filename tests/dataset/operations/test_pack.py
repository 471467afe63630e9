"""`pack`: every token once, in rows that any rank can read."""

import json
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import samerun as sr
from samerun._dataset.dataset import recipe_of

from harness import run_ranks
from reading import SAMPLE_FILES, plain

both_ways = pytest.mark.parametrize("split", [True, False])
GOLDEN = json.loads((Path(__file__).parents[2] / "golden/packing-v1.json").read_text())


def numbered(lengths):
    """Return documents whose tokens count up from 1, so that each is known by its value."""
    ends = np.cumsum(lengths).tolist()
    return [list(range(end - size + 1, end + 1)) for end, size in zip(ends, lengths, strict=True)]


DOCUMENTS = numbered([3, 0, 9, 2, 7, 5, 40, 8, 0, 1, 16, 4, 4, 6, 0])


def pack(source, split=True, length=8, **options):
    return sr.Dataset(source).pack(length=length, split_documents=split, **options)


def rows(data, size=5, **options):
    loader = sr.Loader(data, global_batch_size=size, **options)
    batches = [plain(batch) for batch in loader]
    loader.close()
    return [
        dict(zip(b, row, strict=True)) for b in batches for row in zip(*b.values(), strict=True)
    ]


def segments_of(row):
    """Return a row's runs of tokens, having checked its positions, segments and padding."""
    runs = [[] for _ in range(max(row["segments"]))]
    for token, segment in zip(row["tokens"], row["segments"], strict=True):
        if segment:
            runs[segment - 1].append(token)
    padding = [0] * (len(row["tokens"]) - sum(map(len, runs)))
    assert min(map(len, runs)) > 0
    assert row["tokens"] == [token for run in runs for token in run] + padding
    assert row["positions"] == [at for run in runs for at in range(len(run))] + padding
    assert row["segments"] == [n for n, run in enumerate(runs, 1) for _ in run] + padding
    return runs


def parquet(folder, documents, kind):
    table = pa.table({"id": range(len(documents)), "ids": pa.array(documents, kind)})
    pq.write_table(table, folder / "documents.parquet", row_group_size=4)
    return sr.read(folder / "documents.parquet")


def test_a_row_restarts_its_positions_and_segments():
    assert plain(list(pack(numbered([3, 6]), length=5))) == [
        {"tokens": [1, 2, 3, 4, 5], "positions": [0, 1, 2, 0, 1], "segments": [1, 1, 1, 2, 2]},
        {"tokens": [6, 7, 8, 9, 0], "positions": [0, 1, 2, 3, 0], "segments": [1, 1, 1, 1, 0]},
    ]


@pytest.mark.parametrize("length", [1, 3, 8, 200])
def test_running_documents_give_every_token_once_and_in_order(length):
    packed = rows(pack(DOCUMENTS, length=length))
    runs = [run for row in packed for run in segments_of(row)]
    assert [token for run in runs for token in run] == list(range(1, 106))
    assert len(packed) == -(-105 // length)
    assert all(any(set(run) <= set(document) for document in DOCUMENTS) for run in runs)


@pytest.mark.parametrize("length", [1, 3, 8, 200])
def test_only_an_overlong_document_is_cut(length):
    runs = [run for row in rows(pack(DOCUMENTS, False, length)) for run in segments_of(row)]
    pieces = [each[at : at + length] for each in DOCUMENTS for at in range(0, len(each), length)]
    assert sorted(runs) == pieces


def test_whole_documents_do_not_come_sorted_by_length():
    draw = random.Random(0)
    packed = rows(pack(numbered([draw.randint(1, 60) for _ in range(2000)]), False, 64), 500)
    longest = [max(row["positions"]) for row in packed]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.15


@both_ways
def test_a_resume_after_each_row_on_other_ranks_gives_each_token_once(split):
    def tokens(world_size, until, state=None):
        found = []
        for rank in range(world_size):
            data = pack(numbered([3, 9, 2, 7, 5]), split)
            world = sr.World(rank=rank, world_size=world_size)
            loader = sr.Loader(data, global_batch_size=1, shuffle=True, world=world)
            if state:
                loader.load_state_dict(state)
            for step in loader.steps(until):
                found += step.batch["tokens"][step.batch["segments"] > 0].tolist()
        return found, loader.state_dict()

    for stop in range(1, 4):
        head, state = tokens(2, stop)
        assert sorted(head + tokens(3, 4, state)[0]) == list(range(1, 27))


@pytest.mark.skipif(not SAMPLE_FILES.exists(), reason="needs the sample files")
@both_ways
def test_real_text_fills_over_97_percent_of_rows_that_hold_four_documents(split):
    lines = (SAMPLE_FILES / "jsonl/gsm8k_test.jsonl").read_bytes().splitlines()
    speeches = (SAMPLE_FILES / "text/tinyshakespeare.txt").read_bytes().split(b"\n\n")
    for documents in (lines, speeches):
        total = sum(map(len, documents))
        length = 4 * total // len(documents)
        assert total / (len(pack(documents, split, length)) * length) > 0.97


@pytest.mark.parametrize(
    "spell",
    [
        tuple,
        bytes,
        np.array,  # an empty one is float64
        lambda tokens: np.array(tokens, np.uint64 if len(tokens) % 2 else np.int8),
        lambda tokens: np.array(tokens, object),
        lambda tokens: list(np.array(tokens, np.uint16)),
        torch.tensor,
        lambda tokens: {"only": tokens},
    ],
)
def test_rows_do_not_depend_on_how_tokens_are_spelled(spell):
    data = pack([spell(document) for document in DOCUMENTS])
    assert rows(data) == rows(pack(DOCUMENTS))
    assert rows(pack(sr.Dataset(list(map(spell, DOCUMENTS))).cache())) == rows(data)
    assert {column.dtype for row in data for column in row.values()} == {np.dtype(np.int64)}


def test_any_int64_is_kept_exactly():
    documents = [[-(2**63), -100], np.array([2**63 - 1], np.uint64), b"\xff"]
    assert plain(pack(documents, length=4)[0]["tokens"]) == [-(2**63), -100, 2**63 - 1, 255]


@both_ways
@pytest.mark.parametrize("kind", [pa.list_(pa.uint8()), pa.large_list(pa.uint64()), pa.binary()])
def test_a_column_of_files_packs_like_its_lists(tmp_path, kind, split):
    values = [bytes(each) for each in DOCUMENTS] if kind == pa.binary() else DOCUMENTS
    files = parquet(tmp_path, values, kind)
    data = sr.concat([files.select([6, 2, 1, 10]), files])
    expected = pack([DOCUMENTS[i] for i in (6, 2, 1, 10)] + DOCUMENTS, split)
    assert rows(pack(data, split, column="ids"), shuffle=True) == rows(expected, shuffle=True)


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_documents_and_rows_can_be_saved_cached_filtered_and_blended(tmp_path, format):
    documents = sr.Dataset([{"id": n, "ids": each} for n, each in enumerate(DOCUMENTS)])
    documents.save(tmp_path / "documents", format=format)
    stored = sr.concat([sr.read(tmp_path / "documents"), documents.cache()])
    data = pack(stored.filter(lambda row: row["id"] != 2), False, column="ids")
    expected = rows(pack((DOCUMENTS[:2] + DOCUMENTS[3:]) * 2, False))
    data.save(tmp_path / "rows", format=format)
    assert rows(data) == rows(data.cache()) == rows(sr.read(tmp_path / "rows")) == expected
    full = data.filter(lambda row: row["segments"].all())
    assert rows(full) == [row for row in expected if all(row["segments"])]
    mix = sr.Mix({"a": data, "b": pack(DOCUMENTS)}, weights={"a": 1, "b": 1})
    step = sr.Loader(mix, global_batch_size=12, shuffle=True).step(3)
    by_name = {"a": expected, "b": rows(pack(DOCUMENTS))}
    wanted = [by_name[name][i]["tokens"] for name, i in zip(step.sources, step.ids, strict=True)]
    assert step.batch["tokens"].tolist() == wanted


def test_cached_rows_are_made_again_when_only_the_tokens_change():
    for token in (1, 2):
        data = pack(sr.Dataset(range(4)).map(lambda _, token=token: [token] * 2)).cache()
        assert data[0]["tokens"].tolist() == [token] * 8


def test_documents_of_one_size_pack_from_files_and_arrays(tmp_path):
    documents = numbered([3] * 9)
    files = parquet(tmp_path, documents, pa.list_(pa.int32(), 3))
    assert rows(pack(files, column="ids")) == rows(pack(documents))
    assert rows(pack(np.array(documents))) == rows(pack(documents))


@both_ways
@pytest.mark.parametrize("documents", [[], [[], b""]])
def test_no_tokens_give_no_rows(documents, split):
    assert len(pack(documents, split)) == 0


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (None, "missing"),
        ("text", "Tokenise"),
        (7, "integers"),
        ([1, 2.0], "integers"),
        ([1, None], "integers"),
        ([[1], [2]], "flat"),
        ([True], "integers"),
        ([2**63], "int64"),
        (np.array([2**63], np.uint64), "int64"),
        (np.ones(2), "float64"),
        (np.ones((1, 2), int), r"shape \(1, 2\)"),
        (torch.ones(2, dtype=torch.bfloat16), "bfloat16"),
        ({"a": [1], "b": [2]}, r"\['a', 'b'\]"),
    ],
)
def test_what_is_not_a_document_is_refused_by_its_number(bad, message):
    with pytest.raises((TypeError, ValueError), match=f"sample 2.*{message}"):
        pack([[1], [2], bad])


@pytest.mark.parametrize(
    ("bad", "kind"), [(None, pa.int32()), ([1, None], pa.int32()), ([0.5], pa.float32())]
)
def test_a_bad_row_of_a_file_is_refused_by_its_number(tmp_path, bad, kind):
    with pytest.raises((TypeError, ValueError), match="sample 5"):
        pack(parquet(tmp_path, [[]] * 5 + [bad], pa.list_(kind)), column="ids")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "length=0"),
        ({"length": 8.0}, "length=8.0"),
        ({"length": 2**40}, "too large"),
        ({"column": 0}, "column=0"),
        ({"column": "idz"}, r"'idz'.*\['id', 'ids'\]"),
        ({"column": None}, "needs column="),
        ({"column": "id"}, "sample 0"),
        ({"split": "no"}, "split_documents='no'"),
        ({"workers": -1}, "workers=-1"),
    ],
)
def test_bad_options_are_refused_at_the_call(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pack(parquet(tmp_path, DOCUMENTS, None), **{"column": "ids", **options})


def test_a_random_transform_is_refused_before_pack_and_draws_afresh_after_it():
    with pytest.raises(ValueError, match=r"before pack\(\) drew from random"):
        pack(sr.Dataset(DOCUMENTS).map(lambda tokens: [*tokens, random.randrange(9)]))
    data = pack(sr.Dataset(DOCUMENTS).map(list)).map(lambda row: random.random())
    loader = sr.Loader(data, global_batch_size=4)
    draws = [draw for _ in range(2) for batch in loader for draw in batch.tolist()]
    assert len(set(draws)) == 28
    assert draws[:14] == list(data)


def test_it_composes_with_transforms_subsets_and_unions():
    shifted = sr.Dataset(DOCUMENTS).map(lambda tokens: {"ids": [token + 1 for token in tokens]})
    data = shifted.map_batches(dict).select(range(2, 12)).pack(length=8)
    expected = rows(pack([[token + 1 for token in tokens] for tokens in DOCUMENTS[2:12]]))
    assert rows(data) == expected
    assert rows(sr.concat([data, data.select([3, 0])])) == [*expected, expected[3], expected[0]]
    assert rows(data.pack(length=8, column="tokens"))[0]["tokens"] == expected[0]["tokens"]


@both_ways
def test_a_block_shuffle_holds_every_row_once(tmp_path, split):
    data = pack(parquet(tmp_path, DOCUMENTS, None), split, column="ids")
    assert sorted(rows(data, shuffle="blocks"), key=str) == sorted(rows(data), key=str)


class Logged:
    """Documents that print a dot for each read."""

    def __init__(self, count, size=5):
        self.count, self.size = count, size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        print(end=".")
        return [index] * self.size


@both_ways
def test_a_second_call_reads_no_document_and_a_row_only_its_own(capsys, split):
    pack(Logged(3000), split, 10)
    assert len(capsys.readouterr().out) >= 3000
    assert plain(pack(Logged(3000), split, 10)[1000]["tokens"]) == [2000] * 5 + [2001] * 5
    assert capsys.readouterr().out == ".."


def test_a_long_document_is_not_computed_again_for_each_row(capsys):
    data = pack(Logged(1, 800))
    capsys.readouterr()
    assert len(rows(data)) == 100
    assert capsys.readouterr().out == "."


def test_a_changed_document_or_function_is_planned_again():
    assert [len(pack([[1] * size])) for size in (8, 9)] == [1, 2]
    assert [len(pack(sr.Dataset([[1]]).map(lambda x, n=n: x * n))) for n in (8, 9)] == [1, 2]


def test_a_copy_refuses_to_plan_again_from_other_lengths(cache_folder):
    data = pack(documents := numbered([3, 4]))
    documents[1].pop()
    shutil.rmtree(cache_folder)
    with pytest.raises(ValueError, match="has left the cache"):
        pickle.loads(pickle.dumps(data))[0]


def test_a_damaged_document_is_an_error_that_offers_no_skipping(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"ids": [1, 2]}\n{"ids": [3\n{"ids": [4]}\n')
    with pytest.raises(sr.SampleError, match=r"row 1 .*a\.jsonl.*select\(\) before pack"):
        pack(sr.read(tmp_path / "a.jsonl"))
    assert pack(sr.read(tmp_path / "a.jsonl").select([0, 2]))[0]["tokens"][:3].tolist() == [1, 2, 4]


def test_a_document_that_changes_under_a_plan_is_an_error():
    documents = numbered([3, 4])
    data = pack(documents)
    documents[1].append(8)
    with pytest.raises(sr.SampleError, match=r"Document 1 had 4 tokens.* has 5"):
        data[0]


def test_a_state_refuses_other_lengths_and_options():
    def loader(lengths, **options):
        return sr.Loader(pack(numbered(lengths), **options), global_batch_size=1)

    state = loader([4, 4, 8]).state_dict()
    loader([4, 4, 8]).load_state_dict(state)
    for other in (loader([4, 8, 4]), loader([4, 4, 8], split=False), loader([4, 4, 8], length=9)):
        with pytest.raises(sr.ResumeError):
            other.load_state_dict(state)


def test_released_fingerprints_and_blocks_never_change():
    for case in GOLDEN["sources"]:
        node = recipe_of(pack(DOCUMENTS, case["split_documents"])).node
        assert (node.fingerprint, node.boundaries().tolist()) == (case["fingerprint"], case["cuts"])


@both_ways
def test_a_copy_is_small_and_outlives_the_cache(cache_folder, split):
    data = pack(Logged(5000), split)
    expected, copy = rows(data, 500), pickle.dumps(data)
    assert len(copy) < 3000
    shutil.rmtree(cache_folder)
    assert rows(data, 500) == rows(pickle.loads(copy), 500) == expected


@pytest.mark.slow
def test_workers_change_no_row(tmp_path):
    data = parquet(tmp_path, DOCUMENTS, None).map(lambda row: row["ids"])
    assert rows(pack(data, False, workers=1), workers=1) == rows(pack(DOCUMENTS, False))


@pytest.mark.slow
def test_the_ranks_of_a_host_measure_the_documents_once_between_them():
    program = (
        "import samerun as sr, time\n"
        "def document(i): print(end='~'); time.sleep(0.01); return [i] * 3\n"
        "assert len(sr.Dataset(range(100)).map(document).pack(length=6, workers=0)) == 50"
    )
    results = run_ranks(3, "-c", program)
    assert [result.code for result in results] == [0] * 3
    assert sorted(result.output.count("~") for result in results) == [0, 0, 100]
