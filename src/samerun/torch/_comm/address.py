"""The address of the `TCPStore` through which the ranks of a job find each other.

MASTER_ADDR and MASTER_PORT give the address, but srun and mpirun set neither. A missing one is
derived from the launcher's variables if all ranks must derive the same value, or else is an error.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess

from samerun._errors import show
from samerun._network import Endpoint, is_loopback, port_of, resolve
from samerun._world import Placement

# Variables that are equal on all ranks of a job, and differ between jobs on a host.
_JOB_IDS = {
    "Slurm": ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    "Open MPI": ("PMIX_NAMESPACE",),
    "Horovod": ("HOROVOD_GLOO_RENDEZVOUS_PORT",),
    "SageMaker": ("SM_HOSTS",),
}


def job_id(place: Placement) -> str:
    """Return the launcher's job id if the port is derived from it, or else "".

    It tells apart two jobs that have derived the same port.
    """
    ids = [os.environ.get(name, "") for name in _JOB_IDS.get(place.launcher or "", ())]
    return ".".join(ids) if all(ids) and not os.environ.get("MASTER_PORT") else ""


def store_address(place: Placement) -> Endpoint:
    """Return the address of the store that rank 0, or its agent, hosts."""
    host = os.environ.get("MASTER_ADDR", "").strip("[]") or _first_host(place)
    text = os.environ.get("MASTER_PORT")
    if text and not (text.isdecimal() and 0 < int(text) < 65536):
        raise ValueError(f"MASTER_PORT={show(text)} is not a port. Set it between 1 and 65535.")
    port = int(text) if text else None
    if job := job_id(place):
        port = port_of(job)
    if host is None or port is None:
        missing = ["MASTER_ADDR (the host of rank 0)"] if host is None else []
        if port is None:
            missing.append("MASTER_PORT (a free port on the host of rank 0)")
        raise ValueError(
            f"This process is rank {place.world.rank} of {place.world.world_size}, according to "
            f"{place.launcher}, but nothing says where to meet the others. "
            f"Set {' and '.join(missing)}, alike on every rank."
        )
    return Endpoint(host, port)


def _first_host(place: Placement) -> str | None:
    """Return the host of rank 0, if every rank can know it."""
    if place.local_size == place.world.world_size:
        return "127.0.0.1"
    if place.launcher == "SageMaker":
        return str(json.loads(os.environ["SM_HOSTS"])[0])
    if place.launcher != "Slurm" or not (nodes := os.environ.get("SLURM_STEP_NODELIST")):
        return None
    # --distribution=arbitrary can put rank 0 on any node, as can a topology since Slurm 26.05.
    first = first_node(nodes)
    here = os.environ.get("SLURM_NODEID", "0"), os.environ.get("SLURMD_NODENAME", first)
    if place.world.rank == 0 and here != ("0", first):
        return None
    return _node_address(first)


def first_node(nodes: str) -> str:
    """Return the first name in a Slurm host list.

    >>> first_node("gpu[07-09,12],cpu1"), first_node("r[2-3]n[1,5]"), first_node("a,b[1-2]")
    ('gpu07', 'r2n1', 'a')
    """
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _node_address(node: str) -> str | None:
    """Return the node's name if it resolves to the node, or else Slurm's address for the node."""
    # Try DNS first, to spare Slurm's controller a call from every rank.
    address, is_here = resolve(node), os.environ.get("SLURM_NODEID", "0") == "0"
    if address and (is_here or not is_loopback(address)):
        return node
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.run(
            ["scontrol", "show", "node", node], capture_output=True, text=True, timeout=60
        )
        if match := re.search(r"\bNodeAddr=(\S+)", shown.stdout):
            return match[1]
    return node if address else None
