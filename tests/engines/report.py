"""`report.py MODE FOLDER`: each rank writes down who it is, whom it reached and what it read."""

import dataclasses
import json
import os
import sys
import uuid
from pathlib import Path

import samerun as sr


def read_epoch(world=None):
    loader = sr.Loader(range(48), global_batch_size=24, shuffle=True, world=world)
    return [int(row) for batch in loader for row in batch]


def alone():
    """What a process knows before any group exists."""
    return {"world": dataclasses.astuple(sr.World.detect()), "rows": read_epoch()}


def with_torch():
    import torch
    import torch.distributed as dist

    from samerun.torch import init

    report = alone()
    device = init()
    report["gathered"] = None
    if dist.is_initialized():
        assert report["world"] == (dist.get_rank(), dist.get_world_size())
        ranks = [torch.tensor(-1, device=device) for _ in range(dist.get_world_size())]
        dist.all_gather(ranks, torch.tensor(dist.get_rank(), device=device))
        report["gathered"] = [int(rank) for rank in ranks]
    return report


def after_a_crash():
    """Rank 1 dies after the first attempt has joined; rank 0 is late for the second."""
    import time

    import torch.distributed as dist

    crashed = Path("crashed")
    is_restart = crashed.exists()
    if is_restart and os.environ["RANK"] == "0":
        time.sleep(3)
    report = with_torch()
    if not is_restart:
        if dist.get_rank() == 1:
            crashed.touch()
            os._exit(1)
        dist.barrier()
    return report


def with_meshes():
    from torch.distributed.device_mesh import init_device_mesh

    from samerun.torch import world

    report = with_torch()
    layouts = {"contiguous": ((2, 4), ("dp", "tp")), "strided": ((4, 2), ("tp", "dp"))}
    for layout, (shape, names) in layouts.items():
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        assert world(mesh["dp"]) == world(mesh.get_group("dp"))
        report[layout] = read_epoch(world(mesh["dp"]))
    return report


def with_jax():
    import jax
    from jax.experimental import multihost_utils

    # Joining fails once a backend has started, so this also shows that detection starts none.
    assert sr.World.detect() == sr.World(rank=0, world_size=1)
    jax.distributed.initialize(
        "127.0.0.1:7000",
        num_processes=2,
        process_id=int(os.environ["PROCESS"]),
        cluster_detection_method="deactivate",
    )
    report = alone()
    report["gathered"] = multihost_utils.process_allgather(jax.process_index()).tolist()
    assert sr.World.detect() == sr.World(*report["world"]) == sr.World(jax.process_index(), 2)
    return report


def on_ray(folder):
    """Run a trainer that makes a torch group, and one that sets no variables at all."""
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    ray.init(
        num_cpus=4,
        object_store_memory=100 * 2**20,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )
    assert sr.World.detect() == sr.World(rank=0, world_size=1)
    for trainer, work in ((TorchTrainer, with_torch), (DataParallelTrainer, alone)):

        def train(config):
            report = config["work"]()
            assert report["world"][0] == ray.train.get_context().get_world_rank()
            save(report, folder / config["work"].__name__)

        trainer(
            train,
            train_loop_config={"work": work},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=str(Path("results").absolute())),
        ).fit()
    ray.shutdown()


def save(report, folder):
    folder.mkdir(exist_ok=True)
    (folder / f"{uuid.uuid4()}.json").write_text(json.dumps(report))


MODES = {
    "alone": alone,
    "torch": with_torch,
    "crash": after_a_crash,
    "meshes": with_meshes,
    "jax": with_jax,
}

if __name__ == "__main__":
    mode, folder = sys.argv[1], Path(sys.argv[2])
    if mode == "ray":
        on_ray(folder)
    else:
        save(MODES[mode](), folder)
