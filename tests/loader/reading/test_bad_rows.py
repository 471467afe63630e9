import json

import numpy as np
import pytest
from PIL import Image

import samerun as sr

from reading import plain


def damaged_lines(path, count, bad):
    lines = ['{"id": oops' if i in bad else json.dumps({"id": i, "x": i / 2}) for i in range(count)]
    path.write_text("\n".join(lines))
    return sr.read(path)


def placed(data, world_size, **options):
    """Return the step, slot and value of each real row, over all ranks."""
    found = []
    for rank in range(world_size):
        for step in sr.Loader(data, world=sr.World(rank, world_size), **options).steps():
            values = np.asarray(step.batch["id"] if step.batch else [], int)
            assert values.tolist() == step.ids.tolist()
            assert step.ids.tolist() == [i for m in step.micro_batches for i in m.ids.tolist()]
            assert all(len(micro.ids) for micro in step.micro_batches)
            rows = zip(step.slots[step.mask].tolist(), values[step.mask].tolist(), strict=True)
            found += [(step.number, *row) for row in rows]
    return sorted(found)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_row_is_an_error_that_names_the_file_and_the_row(tmp_path, workers):
    data = damaged_lines(tmp_path / "a.jsonl", 10, {5}).select([9, 5, 2])
    with pytest.raises(sr.SampleError, match=r"row 5 .*a\.jsonl.*on_error='skip'") as caught:
        list(sr.Loader(data, global_batch_size=3, workers=workers))
    assert caught.value.ids == (1,)


@pytest.mark.parametrize("last_batch", ["keep", "pad"])
@pytest.mark.parametrize(("world_size", "micro"), [(1, None), (3, None), (6, None), (2, 1), (2, 2)])
def test_skipping_moves_no_other_row(tmp_path, caplog, world_size, micro, last_batch):
    options = {"global_batch_size": 6, "micro_batch_size": micro, "last_batch": last_batch}
    options |= {"shuffle": True, "seed": 1}
    clean = placed(damaged_lines(tmp_path / "clean.jsonl", 100, ()), 1, **options)
    bad = {clean[0][2], clean[1][2], clean[-1][2]}
    data = damaged_lines(tmp_path / "a.jsonl", 100, bad)
    assert placed(data, world_size, on_error="skip", **options) == [
        r for r in clean if r[2] not in bad
    ]
    assert sorted(record.args[0] for record in caplog.records) == sorted(bad)
    assert all("a.jsonl" in record.getMessage() for record in caplog.records)


def test_the_other_rows_keep_their_random_numbers_in_workers_too(tmp_path):
    def batches(data, **options):
        data = data.map(lambda row: (row["id"], np.random.rand(), sr.rng().random()))
        loader = sr.Loader(data, global_batch_size=4, **options)
        return [row for batch in loader for row in zip(*plain(batch), strict=True)]

    clean = batches(damaged_lines(tmp_path / "clean.jsonl", 10, ()))
    data = damaged_lines(tmp_path / "a.jsonl", 10, {5})
    for workers in 0, 2:
        assert batches(data, on_error="skip", workers=workers) == clean[:5] + clean[6:]


def test_padding_keeps_the_shape_and_masks_the_row(tmp_path):
    data = damaged_lines(tmp_path / "a.jsonl", 8, {1, 2})
    step = sr.Loader(data, global_batch_size=4, last_batch="pad", on_error="skip").step(0)
    assert (step.batch["id"].tolist(), step.mask.tolist()) == (
        [0, 3, 3, 3],
        [True, False, False, True],
    )


def test_a_share_of_only_damaged_rows_is_an_empty_batch(tmp_path):
    def collate(samples):
        return np.array([samples[0]["id"]])

    data = damaged_lines(tmp_path / "a.jsonl", 4, {1})
    batches = list(sr.Loader(data, global_batch_size=1, on_error="skip"))
    assert [batch["id"].tolist() for batch in batches] == [[0], [], [2], [3]]
    assert batches[1]["x"].dtype == np.float64
    loader = sr.Loader(data, global_batch_size=1, on_error="skip", collate=collate)
    assert [batch.tolist() for batch in loader] == [[0], [], [2], [3]]


def test_too_many_damaged_rows_stop_any_rank(tmp_path):
    data = damaged_lines(tmp_path / "a.jsonl", 1000, range(1, 1000, 10))
    options = {"global_batch_size": 2, "on_error": "skip", "world": sr.World(1, 2)}
    with pytest.raises(sr.SampleError, match=r"left out 26 of .*5\.00%.*max_skipped_share"):
        list(sr.Loader(data, **options))
    loader = sr.Loader(data, max_skipped_share=0.2, **options)
    for _ in range(2):
        assert sum(len(batch["id"]) for batch in loader) == 400
    with pytest.raises(ValueError, match="max_skipped_share=5 is not a share"):
        sr.Loader(data, max_skipped_share=5, **options)


def test_failures_of_io_and_of_transforms_are_never_skipped(tmp_path):
    data = damaged_lines(tmp_path / "a.jsonl", 100, ())
    with pytest.raises(sr.SampleError, match="ZeroDivisionError"):
        list(sr.Loader(data.map(lambda row: 1 // row["id"]), global_batch_size=4, on_error="skip"))
    (tmp_path / "a.jsonl").unlink()
    with pytest.raises(OSError, match=r"Cannot read .*a\.jsonl"):
        list(sr.Loader(data, global_batch_size=4, on_error="skip"))


def test_a_row_is_skipped_through_the_users_own_data_set(tmp_path):
    data = damaged_lines(tmp_path / "a.jsonl", 6, {1})

    class Reversed:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return data[5 - index]["id"]

    loader = sr.Loader(Reversed(), global_batch_size=3, on_error="skip")
    assert [batch.tolist() for batch in loader] == [[5, 4, 3], [2, 0]]


def test_peeking_does_not_restart_the_count(tmp_path):
    data = damaged_lines(tmp_path / "a.jsonl", 200, range(1, 200, 2))
    loader = sr.Loader(data, global_batch_size=2, on_error="skip")
    with pytest.raises(sr.SampleError, match="left out 11 of"):
        [loader.step(0) for _ in loader]


def test_a_damaged_row_that_a_batch_function_reads_is_not_the_batchs(tmp_path):
    data = damaged_lines(tmp_path / "a.jsonl", 4, {1})
    looking_up = sr.Dataset(range(4)).map_batches(lambda ids: [data[i] for i in ids])
    with pytest.raises(sr.SampleError, match="map_batches function failed"):
        list(sr.Loader(looking_up, global_batch_size=1, on_error="skip"))


def test_images_decoded_ahead_give_the_batches_and_errors_of_workers(tmp_path):
    for i in range(12):
        Image.new("RGB", (4, 4), (i, 0, 0)).save(tmp_path / f"{i:02}.png")
    (tmp_path / "07.png").write_bytes(b"not an image")

    def darken(row):
        row["image"] //= np.random.randint(1, 3)  # in place: a second try must not see this
        return row["image"][0, 0, 0]

    data, options = sr.read(tmp_path).map(darken), {"global_batch_size": 3, "on_error": "skip"}
    ahead = plain(list(sr.Loader(data, **options)))
    assert ahead == plain(list(sr.Loader(data, workers=1, **options)))
    assert list(map(len, ahead)) == [3, 3, 2, 3]
    batches = iter(sr.Loader(data, global_batch_size=3))
    assert plain([next(batches), next(batches)]) == ahead[:2]
    with pytest.raises(sr.SampleError, match=r"07\.png"):
        next(batches)
