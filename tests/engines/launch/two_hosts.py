"""Two hosts on a bridge, in namespaces, each of which resolves its own name to loopback.

Run it inside a sandbox: `two_hosts.py LAUNCHER COMMAND...` starts the command's ranks on both.
"""

import os
import subprocess
import sys
from pathlib import Path

ADDRESSES = {"first": "10.9.0.1", "second": "10.9.0.2"}


def run(*words):
    subprocess.run(" ".join(words).split(), check=True)


def new_host(name):
    """Return the command that enters it."""
    addresses = ADDRESSES | {name: "127.0.1.1", "localhost": "127.0.0.1"}
    Path(name).write_text("".join(f"{address} {host}\n" for host, address in addresses.items()))
    script = f"hostname {name}; mount --bind {name} /etc/hosts; echo; exec sleep 600"
    command = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", script]
    holder = subprocess.Popen(command, stdout=subprocess.PIPE)
    holder.stdout.readline()
    inside = f"nsenter --target={holder.pid} --net --uts --mount"
    run(inside, "ip link set lo up")
    # An interface that leads nowhere comes first, as a container's bridge does.
    run(inside, "ip link add aside type bridge")
    run(inside, "ip address add 10.8.0.1/24 dev aside")
    run(inside, "ip link set aside up")
    run(f"ip link add {name} type veth peer name wire netns {holder.pid}")
    run(f"ip link set {name} master switch up")
    run(inside, f"ip address add {ADDRESSES[name]}/24 dev wire")
    run(inside, "ip link set wire up")
    return inside.split()


def as_started_by(launcher, rank):
    """Return the variables of one of three ranks, of which two are on the first host."""
    node, local_rank = divmod(rank, 2)
    if launcher == "srun":
        step = (
            f"SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=first,second SLURM_NODEID={node}"
        )
        return f"{step} SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=3 SLURM_LOCALID={local_rank}"
    if launcher == "mpirun":
        ranks = f"OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=3"
        return f"{ranks} PMIX_NAMESPACE=7 MASTER_ADDR=first"
    return f"RANK={rank} WORLD_SIZE=3 MASTER_ADDR={ADDRESSES['first']} MASTER_PORT=29500"


del os.environ["GLOO_SOCKET_IFNAME"]
run("ip link add switch type bridge")
run("ip link set switch up")
hosts, (launcher, *script) = list(map(new_host, ADDRESSES)), sys.argv[1:]
if launcher == "torchrun":
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=first"]
    commands = [
        [*host, *torchrun, f"--node-rank={node}", f"--nproc-per-node={2 - node}", *script]
        for node, host in enumerate(hosts)
    ]
else:
    commands = [
        [*hosts[rank // 2], "env", *as_started_by(launcher, rank).split(), sys.executable, *script]
        for rank in range(3)
    ]
sys.exit(any(process.wait() for process in list(map(subprocess.Popen, commands))))
