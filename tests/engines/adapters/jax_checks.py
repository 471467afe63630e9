"""`jax_checks.py CHECK...`: checks that every process of a JAX job runs, with four devices in all.

`PROCESS` numbers one of two processes; without it there is only one. The reference is always a
plain loader in a world of one.
"""

import io
import json
import os
import re
import signal
import sys
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import samerun as sr
from samerun.jax import steps

ALONE = sr.World(rank=0, world_size=1)
ROWS, BATCH = 27, 12
read = []


def noisy(i):
    read.append(i)
    return {"id": i, "x": sr.rng().random((4, 2), np.float32)}


def mixed_up(batch):
    return {**batch, "x": batch["x"] + batch["x"][sr.rng().permutation(len(batch["x"]))]}


DATA = sr.Dataset(range(ROWS)).map(noisy)


def make(data=DATA, **options):
    return sr.Loader(data, **{"global_batch_size": BATCH, "shuffle": True, "seed": 7, **options})


def shardings():
    a, b, c, d = devices = np.array(jax.devices())  # With two processes, a and b are the first's.
    grid = Mesh(devices.reshape(2, 2), ("outer", "inner"))
    return {
        "in order": NamedSharding(Mesh(devices, ("data",)), P("data")),
        "out of order": NamedSharding(Mesh(np.array([d, a, c, b]), ("data",)), P("data")),
        "model axis within": NamedSharding(grid, P("outer")),
        "model axis across": NamedSharding(grid, P("inner")),
        "two axes": NamedSharding(grid, P(("inner", "outer"))),
        "rows and columns": NamedSharding(grid, P("inner", "outer")),
        "replicated": NamedSharding(grid, P()),
        "explicit": NamedSharding(jax.make_mesh((4,), ("data",)), P("data")),
    }


def compare(found, reference):
    """Each shard must hold its part of the global batch, which zeros fill up."""
    count = 0
    for step, plain in zip(found, reference, strict=True):
        for name in ("number", "epoch", "seed", "size"):
            assert getattr(step, name) == getattr(plain, name), name

        def check(array, rows, slots=plain.slots):
            whole = np.zeros((BATCH, *rows.shape[1:]), rows.dtype)
            whole[slots] = rows
            assert array.shape == whole.shape
            for shard in array.addressable_shards:
                assert np.asarray(shard.data).tolist() == whole[shard.index].tolist()

        jax.tree.map(check, (step.batch, step.mask, step.ids), (plain.batch, plain.mask, plain.ids))
        count += 1
    assert count


def rows_are_the_global_batch_on_any_mesh():
    for sharding in shardings().values():
        for last_batch in ("keep", "pad", "drop"):
            for data, micro in ((DATA, None), (DATA, 5), (DATA.map_batches(mixed_up), 5)):
                options = {"last_batch": last_batch, "micro_batch_size": micro}
                found = list(steps(make(data, **options), sharding, until=5))
                compare(found, make(data, world=ALONE, **options).steps(until=5))
                assert found[0].batch["x"].sharding == sharding


def a_process_reads_only_the_rows_of_its_devices():
    halves = {"in order": range(6), "out of order": [3, 4, 5, 9, 10, 11]}
    halves |= {"model axis within": range(6), "two axes": [0, 1, 2, 6, 7, 8]}
    for name, sharding in shardings().items():
        expected = set(range(BATCH))
        if first := halves.get("in order" if name == "explicit" else name):
            expected = expected - set(first) if jax.process_index() else set(first)
        read.clear()
        next(steps(make(shuffle=False, micro_batch_size=5), sharding))
        assert set(read) == expected, name


def validation_counts_each_sample_once_and_compiles_once():
    for last_batch in ("keep", "pad"):
        traces = []

        @jax.jit
        def tally(ids, mask, seed, traces=traces):
            traces.append(None)
            draw = jax.random.bits(jax.random.key(seed))
            return (jax.nn.one_hot(ids, ROWS) * mask[:, None]).sum(axis=0), draw

        loader, counts = make(last_batch=last_batch), np.zeros(ROWS)
        for epoch in (1, 2):
            for step in steps(loader, shardings()["out of order"]):
                seen, draw = tally(step.batch["id"], step.mask, step.seed)
                counts += np.asarray(seen)
                assert int(draw) == int(jax.random.bits(jax.random.key(int(step.seed))))
            assert counts.tolist() == [epoch] * ROWS
        assert len(traces) == 1


def the_position_is_the_last_step_delivered():
    sharding = shardings()["two axes"]
    stream = sr.Stream(lambda: iter(range(ROWS))).map(noisy)
    mix = sr.Mix({"a": DATA, "b": DATA.select(range(5))}, weights={"a": 2, "b": 1})
    for data, options in [
        (DATA, {}),
        (DATA, {"skip_steps": [range(1, 2), range(5, 6)]}),
        (DATA, {"shuffle": "blocks"}),
        (stream, {"shuffle": False}),
        (stream.map(dict), {"shuffle": False, "last_batch": "pad"}),
        (mix, {}),
    ]:
        whole = list(make(data, world=ALONE, **options).steps(until=8))
        loader = make(data, **options)
        states = [loader.state_dict() for _ in steps(loader, sharding, until=7)]
        assert len(states) == len(whole) - 1
        for done, state in enumerate(states, 1):
            resumed = make(data, **options)
            resumed.load_state_dict(json.loads(json.dumps(state)))
            compare(steps(resumed, sharding, until=8), whole[done:])
    loader = make(skip_steps=range(3, 6))
    assert [[s.number for s in steps(loader, sharding)] for _ in "abc"] == [
        [0, 1, 2],
        [],
        [6, 7, 8],
    ]


def a_loader_made_before_the_group_serves_with_workers():
    compare(steps(EARLY, shardings()["out of order"], until=4), make(world=ALONE).steps(until=4))
    assert EARLY.state_dict()["step"] == 4
    assert not list(steps(EARLY, shardings()["in order"], until=4))


def a_bare_loader_suits_only_a_mesh_in_process_order():
    batch, whole = make().step(0).batch["id"], make(world=ALONE).step(0).batch["id"]
    for name, fits in (("in order", True), ("out of order", False)):
        array = jax.make_array_from_process_local_data(shardings()[name], batch)
        found = multihost_utils.process_allgather(array, tiled=True)
        assert (found.tolist() == whole.tolist()) == fits


def damaged_rows_are_masked_and_move_no_other():
    path = Path(f"rows-{jax.process_index()}.tar")
    with tarfile.open(path, "w") as archive:
        for row in range(ROWS):
            text = b"oops" if row in (4, 25) else b"%d" % row
            member = tarfile.TarInfo(f"{row:02}.cls")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text))
    data = sr.read(path).map(lambda sample: sample["cls"])
    for last_batch in ("keep", "pad"):
        options = {"on_error": "skip", "last_batch": last_batch, "shuffle": False}
        found = list(steps(make(data, **options), shardings()["out of order"]))
        compare(found, make(data, world=ALONE, **options).steps())
        assert sum(int(step.mask.sum()) for step in found) == ROWS - 2


def a_custom_collate_fills_a_process_without_rows():
    def pairs(samples):
        return [np.array([s["id"] for s in samples]), np.stack([s["x"] for s in samples])]

    found = steps(make(collate=pairs), shardings()["in order"])
    compare(found, make(collate=pairs, world=ALONE).steps())


def numbers_that_do_not_fit_are_refused():
    def first(value):
        loader = make([{"v": value}] * ROWS)
        try:
            return next(steps(loader, shardings()["replicated"])).batch["v"]
        except ValueError:
            assert loader.state_dict()["step"] == 0
            raise

    for value in (2**31, -(2**31) - 1, np.uint64(2**32), 1e39):
        with pytest.raises(ValueError, match=r"batch\['v'\] holds .*jax_enable_x64"):
            first(value).block_until_ready()
        with jax.enable_x64():
            assert first(value).tolist() == [value] * BATCH
    for value, expected in [
        (2**31 - 1, np.int32(2**31 - 1)),
        (0.1, np.float32(0.1)),
        (-np.inf, np.float32(-np.inf)),
        (np.array(3, ">i2"), np.int16(3)),
    ]:
        assert (first(value).dtype, first(value).tolist()) == (expected.dtype, [expected] * BATCH)
    huge = next(steps(make(range(10**10), collate=np.float32), shardings()["replicated"]))
    with pytest.raises(ValueError, match=r"step\.ids holds"):
        huge.ids.block_until_ready()


def what_cannot_be_placed_is_refused():
    rows, grid = shardings()["in order"], shardings()["rows and columns"]
    ragged = make(range(ROWS), collate=lambda ids: np.zeros((len(ids), len(ids))))
    for loader, sharding, error, words in [
        (make([{"t": "a"}] * ROWS), rows, TypeError, "batch['t'] is a list of values such as 'a'"),
        (make(np.array(["a"] * ROWS)), rows, TypeError, "JAX holds only arrays of numbers"),
        (make(global_batch_size=6), rows, ValueError, "global_batch_size that is a multiple of 4"),
        (make(np.zeros((ROWS, 3))), grid, ValueError, "batch has 3 entries on axis 1"),
        (make(collate=len), rows, ValueError, "cannot be sharded by row"),
        (ragged, rows, ValueError, "pad it to a fixed length"),
        (make(), rows.mesh, TypeError, "not a NamedSharding"),
        (DATA, rows, TypeError, "not a samerun.Loader"),
    ]:
        with pytest.raises(error, match=re.escape(words)):
            list(steps(loader, sharding))
    loader = make()
    with pytest.raises(RuntimeError, match="moved the loader"):
        [loader.set_epoch(3) for _ in steps(loader, rows)]


def processes_that_jax_does_not_know_of_are_refused():
    with pytest.raises(ValueError, match=r"jax\.distributed\.initialize"):
        steps(make(world=sr.World(rank=1, world_size=2)), shardings()["in order"])


def tensors_keep_their_type():
    import torch

    rows = torch.arange(ROWS) / 3
    loader = make(torch.utils.data.TensorDataset(rows, rows.bfloat16()), shuffle=False)
    single, half = next(steps(loader, shardings()["in order"])).batch
    assert (str(single.dtype), single.tolist()) == ("float32", rows[:BATCH].tolist())
    assert (str(half.dtype), half.tolist()) == ("bfloat16", rows[:BATCH].bfloat16().tolist())


def killed():
    loader = make(workers=1)
    for step in steps(loader, shardings()["out of order"], until=9):
        if step.number == 3:
            Path(f"state-{jax.process_index()}").write_text(json.dumps(loader.state_dict()))
            multihost_utils.sync_global_devices("saved")
            os.kill(os.getpid(), signal.SIGKILL)


def a_killed_job_resumes_on_another_process_count():
    assert Path("state-0").read_text() == Path("state-1").read_text()
    loader = make()
    loader.load_state_dict(json.loads(Path("state-1").read_text()))
    whole = list(make(world=ALONE).steps(until=9))
    compare(steps(loader, shardings()["two axes"], until=9), whole[4:])


if __name__ == "__main__":
    EARLY, process = make(workers=2), os.environ.get("PROCESS")
    jax.config.update("jax_num_cpu_devices", 2 if process else 4)
    if process:
        jax.distributed.initialize(
            "127.0.0.1:7000", 2, int(process), cluster_detection_method="deactivate"
        )
    for name in sys.argv[1:]:
        globals()[name]()
        print("passed:", name, flush=True)
