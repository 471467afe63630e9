"""Connects to a Ray cluster, or starts a private Ray that keeps to this host."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import signal
import site
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from samerun._compat import RAY
from samerun._errors import import_extra
from samerun._launch import environment


@contextlib.contextmanager
def connected(address: str, *, local_cpus: float) -> Iterator[str]:
    """Hold a connection to Ray, and yield a scratch folder. Ray must not be imported before."""
    os.environ["RAY_TRAIN_V2_ENABLED"] = "1"  # Ray reads it on import, and again for each trainer.
    with tempfile.TemporaryDirectory(prefix="samerun-launch-") as scratch:
        variables, options = environment.snapshot(), {}
        if address == "local":
            variables |= private_variables(scratch)
            options = {"num_cpus": math.ceil(local_cpus), "include_dashboard": False}
            # No data goes through the object store, which would take a third of the memory.
            options["object_store_memory"] = 100 << 20
        handler = signal.getsignal(signal.SIGTERM)
        with environment.replaced(variables):
            ray = _load_ray()
            if ray.is_initialized():
                raise ValueError(
                    "This process is connected to Ray already. Submit all jobs to one RayEngine."
                )
            try:
                # The ranks' output comes through the board, whole and with no prefixes.
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
            except ConnectionError as error:
                raise ConnectionError(
                    f"No Ray cluster answers at {address!r}. Check --address and RAY_ADDRESS, or "
                    f"pass --address local. {error}"
                ) from None
        # On the main thread, `ray.init` has set a handler that exits the process.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
        try:
            yield scratch
        finally:
            ray.shutdown()


def _load_ray() -> ModuleType:
    ray: ModuleType = RAY.load("--on ray")
    try:
        import_extra("ray.train", "ray", "--on ray")
    except ImportError as error:  # Ray's own, for a package that only its trainers need.
        raise ValueError(
            f"Ray Train cannot be loaded. Run pip install 'samerun[ray]'. {error}"
        ) from None
    RAY.require(
        "--on ray",
        "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer",
        "ray.train.backend:Backend.share_cuda_visible_devices",
        "ray.train.backend:BackendConfig.backend_cls",
    )
    return ray


def private_variables(home: str) -> dict[str, str]:
    """Prepare a home for a local Ray, and return the variables that keep it off the network."""
    # Unless it finds this file, Ray asks cloud metadata services where it runs, even with usage
    # statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": home,
        "PYTHONUSERBASE": site.getuserbase(),  # Packages under the real home stay importable.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # At its default of 15, any other work starves the ranks.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: the node's address is loopback.
    }
