"""Three nodes on a bridge, in network namespaces, of which rank 0's is cut off, then frozen.

Run it inside a sandbox, with the benchmarks on the path. It prints the agents' output.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
from chaos import Cluster


def ip(words, inside=()):
    subprocess.run([*inside, "ip", *words.split()], check=True)


def new_node(number):
    """Return the command that enters a new namespace, whose address is 10.9.0.`number`."""
    command = ["unshare", "--net", "sh", "-c", "echo; exec sleep 600"]
    holder = subprocess.Popen(command, stdout=subprocess.PIPE)
    holder.stdout.readline()
    inside = ["nsenter", f"--target={holder.pid}", "--net"]
    ip(f"link add port{number} type veth peer name wire netns {holder.pid}")
    ip(f"link set port{number} master switch up")
    ip(f"address add 10.9.0.{number}/24 dev wire", inside)
    ip("link set wire up", inside)
    ip("link set lo up", inside)
    return inside


def goes_on(cluster, ranks, change):
    since = len(cluster.steps()) - 1
    change()
    step = cluster.recovery(since, ranks)
    print(f"{ranks} ranks after {step.time - cluster.steps()[since].time:.1f} s")
    cluster.settle()


del os.environ["GLOO_SOCKET_IFNAME"]
ip("link add switch type bridge")
ip("link set switch up")
with Cluster(Path(sys.argv[1]), rendezvous="10.9.0.3:29400", nodes="2:3") as cluster:
    first, *_ = [cluster.start(1, inside=new_node(number)) for number in (1, 2, 3)]
    cluster.recovery(-1)
    cluster.settle()
    # Off the bridge, so that packets vanish and neither end is told. The lowest address has rank 0.
    goes_on(cluster, 2, lambda: ip("link set port1 nomaster"))
    goes_on(cluster, 3, lambda: ip("link set port1 master switch"))
    # Frozen, it cannot even kill its rank, which keeps the folder's lock.
    frozen = [first.pid, cluster.steps()[-1].pid]
    assert psutil.Process(frozen[1]).ppid() == first.pid
    goes_on(cluster, 2, lambda: [os.kill(pid, signal.SIGSTOP) for pid in frozen])
    print(cluster.log())
    goes_on(cluster, 3, lambda: [os.kill(pid, signal.SIGCONT) for pid in reversed(frozen)])
    cluster.finish()
