"""tf.data in this process, and MultiWorkerMirroredStrategy in two others."""

import importlib
import json
import random
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from engines.conftest import Sandbox

import samerun as sr

from harness import TESTS

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def tf():
    Sandbox.require(modules=["tensorflow"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Those of its own imports.
        return importlib.import_module("tensorflow")


@pytest.fixture
def adapter(tf):
    return importlib.import_module("samerun.tensorflow")


def loader_of(data=None, **options):
    data = np.arange(23) if data is None else data
    return sr.Loader(data, **{"global_batch_size": 4, "shuffle": True, "seed": 7, **options})


def lists(batches):
    return [np.asarray(batch).tolist() for batch in batches]


def expected(until, *args, **options):
    return lists(step.batch for step in loader_of(*args, **options).steps(until))


def test_each_pass_is_the_next_epoch_and_a_peek_changes_nothing(tf, adapter):
    loader = loader_of()
    batches = adapter.dataset(loader)
    assert isinstance(batches, tf.data.Dataset)
    assert loader.state_dict() == loader_of().state_dict()
    next(iter(batches))
    assert lists(batches) + lists(batches) == expected(12)
    policy = batches.options().experimental_distribute.auto_shard_policy
    assert policy == tf.data.experimental.AutoShardPolicy.OFF
    assert (len(batches), len(batches.repeat(2)), len(batches.repeat().take(9))) == (6, 12, 9)


PIPELINES = {
    "plain": lambda batches: batches.repeat(),
    "prefetch first": lambda batches: batches.prefetch(9).repeat(),
    "prefetch last": lambda batches: batches.repeat().map(abs, num_parallel_calls=3).prefetch(9),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("taken", [2, 5, 6, 8])
def test_a_checkpoint_holds_what_training_took(tf, adapter, tmp_path, pipeline, taken):
    loader, other = loader_of(), loader_of()
    batches = iter(PIPELINES[pipeline](adapter.dataset(loader)))
    head = lists(next(batches) for _ in range(taken))
    time.sleep(0.05)  # for whatever reads ahead
    assert loader.state_dict()["step"] == taken
    path = tf.train.Checkpoint(position=adapter.Position(loader)).save(tmp_path / "step")
    rest = PIPELINES[pipeline](adapter.dataset(other)).take(14 - taken)
    checkpoint = tf.train.Checkpoint()
    status = checkpoint.restore(path)
    checkpoint.position = adapter.Position(other)  # deferred
    status.assert_consumed()
    assert head + lists(rest) == expected(14)


def test_a_position_refuses_other_data_and_a_traced_save(tf, adapter, tmp_path):
    loader, grown = loader_of(), loader_of(np.arange(30))
    next(iter(adapter.dataset(loader)))
    checkpoint = tf.train.Checkpoint(position=adapter.Position(loader))
    path = checkpoint.write(str(tmp_path / "a"))
    with pytest.raises(sr.ResumeError, match="30"):
        tf.train.Checkpoint(position=adapter.Position(grown)).read(path)
    tf.train.Checkpoint(position=adapter.Position(grown, on_change="next_epoch")).read(path)
    assert grown.epoch == 1
    with pytest.raises(RuntimeError, match="outside"):
        tf.function(lambda: checkpoint.write(path), autograph=False)()


@pytest.mark.parametrize("workers", [0, 1])
def test_draws_ignore_a_training_loop_that_draws_too(adapter, workers):
    def noisy(_):
        time.sleep(0.001)
        return np.random.rand() + random.random()

    data, seen, drawn = sr.Dataset(range(23)).map(noisy), [], []
    loader = loader_of(data, workers=workers)
    np.random.seed(1)
    for batch in adapter.dataset(loader).prefetch(4):
        seen.append(batch)
        for _ in range(10):
            time.sleep(0.0005)
            drawn.append(np.random.rand())
    loader.close()
    assert lists(seen) == expected(6, data)
    assert drawn == np.random.RandomState(1).rand(60).tolist()


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (sr.Mix({"a": range(9), "b": range(50, 55)}, weights={"a": 2, "b": 1}), {}),
        (sr.Stream(lambda: range(23)), {"shuffle": False, "skip_steps": range(4, 7)}),
        (None, {"skip_steps": [range(1, 2), range(4, 7)]}),
        (None, {"skip_steps": [range(6), range(11, 30)]}),
        (sr.Stream(lambda: range(23)), {"shuffle": False, "skip_steps": range(5, 19)}),
        (None, {"micro_batch_size": 1, "world": sr.World(1, 3), "last_batch": "pad"}),
    ],
)
def test_every_kind_of_loader_gives_its_own_batches(adapter, data, options):
    steps = expected(33, data, **options)
    assert lists(adapter.dataset(loader_of(data, **options)).repeat().take(len(steps))) == steps


def test_repeat_counts_skipped_epochs_and_ends_if_there_is_nothing_to_repeat(adapter):
    skips = {"skip_steps": range(6, 12)}
    assert lists(adapter.dataset(loader_of(**skips)).repeat(3)) == expected(18, **skips)
    assert lists(adapter.dataset(loader_of(**skips)).take(0).repeat()) == []


def test_ranks_played_in_one_process_make_up_the_global_batches(adapter):
    ranks = [adapter.dataset(loader_of(world=sr.World(rank, 3))) for rank in range(3)]
    epochs = (zip(*(rank.as_numpy_iterator() for rank in ranks), strict=True) for _ in range(3))
    assert lists(np.concatenate(shares) for epoch in epochs for shares in epoch) == expected(18)


def test_a_loop_in_a_function_moves_the_loader(tf, adapter):
    loader = loader_of()
    batches = adapter.dataset(loader)

    @tf.function
    def epoch():
        rows = tf.zeros([0], tf.int64)
        for batch in batches:
            tf.autograph.experimental.set_loop_options(shape_invariants=[(rows, [None])])
            rows = tf.concat([rows, batch], 0)
        return rows

    assert np.concatenate([epoch(), epoch()]).tolist() == np.concatenate(expected(12)).tolist()
    assert loader.epoch == 2


@pytest.mark.filterwarnings("ignore:Your input ran out of data", "ignore::DeprecationWarning")
def test_keras_fits_on_it_from_the_middle_of_an_epoch(tf, adapter):
    seen = []

    class Recording(tf.keras.Model):
        def train_step(self, batch):
            tf.numpy_function(lambda rows: seen.append(rows.tolist()), [batch], [])
            return {}

    loader, model = loader_of(), Recording()
    list(loader.steps(until=2))
    model.compile(jit_compile=False)
    model.fit(adapter.dataset(loader), epochs=3, shuffle=False, verbose=0)
    assert seen == expected(18)[2:]


def test_the_golden_position_resumes_and_is_still_what_is_written(tf, adapter, tmp_path):
    golden, loader = str(TESTS / "golden/tensorflow-position-v1/step-8"), loader_of()
    checkpoint = tf.train.Checkpoint(position=adapter.Position(loader))
    checkpoint.read(golden).assert_consumed()
    written = checkpoint.write(str(tmp_path / "again"))
    assert lists(adapter.dataset(loader)) == expected(12)[8:]
    key = "position/.ATTRIBUTES/py_state"
    old, new = (json.loads(tf.train.load_variable(path, key)) for path in (golden, written))
    assert new == old


def test_the_spec_is_full_and_values_are_exact(tf, adapter):
    def sample(i):
        return {
            "image": np.full((2, 3), i, np.uint8),
            "pair": (i, f"é{i}\0"),
            "tokens": [2**60 + i] * (i % 3),
            "grids": [np.ones((i % 2, 2), "f4")],
            "age": None if i == 5 else i,
        }

    loader = loader_of(sr.Dataset(range(7)).map(sample), shuffle=False, last_batch="pad")
    batches = adapter.dataset(loader, mask=True)
    assert batches.element_spec[0] == {
        "image": tf.TensorSpec([4, 2, 3], tf.uint8),
        "pair": (tf.TensorSpec([4], tf.int64), tf.TensorSpec([None], tf.string)),
        "tokens": tf.RaggedTensorSpec([None, None], tf.int64),
        "grids": tf.RaggedTensorSpec([None] * 4, tf.float32),
        "age": tf.RaggedTensorSpec([None, None], tf.int64),
    }
    (first, _), (last, mask) = batches
    assert mask.numpy().tolist() == [True, True, True, False]
    assert first["age"].to_list() == [[0], [1], [2], [3]]
    assert last["age"].to_list() == [[4], [], [6], [4]]
    assert last["tokens"].to_list() == [sample(i)["tokens"] for i in (4, 5, 6, 4)]
    assert last["grids"].to_list()[:2] == [[[]], [[[1, 1]]]]
    assert last["pair"][1][0].numpy().decode() == "é4\0"


def test_a_file_tells_of_gaps_that_the_first_batches_lack(tf, adapter, tmp_path):
    rows = [{"text": "a", "n": 1, "x": 0.5, "tags": ["a"]}] * 23
    rows.append({"text": None, "n": None, "x": None, "tags": []})
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = sr.read(tmp_path / "rows.jsonl")
    *_, last = adapter.dataset(loader_of(data, shuffle=False))
    assert last["text"].to_list()[2:] == [[b"a"], []]
    assert last["n"].to_list()[2:] == [[1], []]
    assert last["tags"].to_list()[2:] == [[b"a"], []]
    assert np.isnan(last["x"][3])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"batch\['text'\].*missing value"):
        list(adapter.dataset(loader_of(data.map(dict), shuffle=False)))


def test_empty_and_missing_lists_add_no_dimension(tf, adapter, tmp_path):
    tokens = [[i] * (i % 3) for i in range(24)]
    gaps = [None if i >= 19 else row for i, row in enumerate(tokens)]
    pq.write_table(pa.table({"tokens": tokens, "gaps": gaps}), tmp_path / "rows.parquet")
    data = sr.read(tmp_path / "rows.parquet")
    for each in (data, data.map(dict)):
        batches = adapter.dataset(loader_of(each, shuffle=False))
        spec = tf.RaggedTensorSpec([None, None], tf.int64)
        assert batches.element_spec == {"tokens": spec, "gaps": spec}
        for name, rows in {"tokens": tokens, "gaps": tokens[:19] + [[]] * 5}.items():
            assert [row for batch in batches for row in batch[name].to_list()] == rows


def test_what_no_tensor_holds_and_empty_ranks_are_refused_at_once(adapter):
    with pytest.raises(ValueError, match=r"batch\['when'\].*leave it out"):
        adapter.dataset(loader_of([{"when": object()}] * 4))
    with pytest.raises(ValueError, match="last_batch='pad'"):
        adapter.dataset(loader_of(range(9), world=sr.World(0, 2)))


def test_two_workers_share_each_batch_and_resume_as_one(tf, adapter, sandbox):
    cluster = {"worker": ["127.0.0.1:7200", "127.0.0.1:7201"]}
    job = [sys.executable, Path(__file__).with_name("tensorflow_job.py"), sandbox.folder]
    killed = ["sh", "-c", '"$@"; test $? = 137', "sh", *job]
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    workers = [sandbox.start(*killed, env={"TF_CONFIG": json.dumps(c)}) for c in configs]
    assert all("weights: [1. 1. 1. 1.]" in finish() for finish in workers)

    steps = expected(6, range(21), global_batch_size=10)
    reports = [json.loads((sandbox.folder / f"{rank}.json").read_text()) for rank in range(2)]
    for report in reports:
        assert report["keep"] == report["pad"] == steps
        assert list(map(sorted, report["micro"])) == list(map(sorted, steps))
    assert [a + b for a, b in zip(*(r["plain"] for r in reports), strict=True)] == steps[:2]
    replicas = [a + b for a, b in zip(*(r["replicas"] for r in reports), strict=True)]
    assert [[i for piece in step for i in piece] for step in replicas] == steps[:3]
    assert list(map(len, replicas[0])) == [3, 2, 3, 2]

    loader = loader_of(range(21), global_batch_size=10)
    tf.train.Checkpoint(position=adapter.Position(loader)).read(str(sandbox.folder / "killed1"))
    assert lists(adapter.dataset(loader)) == steps[4:]
