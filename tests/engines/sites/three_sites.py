"""Three sites on a bridge, of which rank 0's is killed and comes back.

Run it inside a sandbox, in a folder that has `sites/NAME/NAME.npy`. Each site has its own network
and mount namespaces, in which `here` is its folder and `sites` is empty. All that crosses the
bridge is recorded in `traffic`. Then a site sends its data on purpose, into `control`.
"""

import contextlib
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from samerun import _journal
from samerun._run_folder.checkpoints import CheckpointDirectory

from harness import wait_until

JOB = Path(__file__).with_name("hospital.py")
FLAGS = "--nodes 2:3 -n 1 --rendezvous 10.9.0.3:29400 --run-id sites"
# Linux has these, and Python's socket module does not name them.
ETH_P_ALL, SO_RCVBUFFORCE, SOL_PACKET, PACKET_STATISTICS = 3, 33, 263, 6

SEND = """
import socket, sys
with socket.create_connection(("10.9.0.9", 7000)) as link, open(sys.argv[1], "rb") as file:
    link.sendfile(file)
"""


def run(words):
    subprocess.run(words.split(), check=True)


class Site:
    def __init__(self, name, number):
        self.folder, self.log = Path("sites", name), Path(f"{name}.log")
        mounts = f"mount --bind {self.folder} here; mount -t tmpfs none sites"
        command = ["unshare", "--net", "--mount", "sh", "-ec", f"{mounts}; echo; exec sleep 900"]
        holder = subprocess.Popen(command, stdout=subprocess.PIPE)
        holder.stdout.readline()
        self.inside = f"nsenter --target={holder.pid} --net --mount --wd"
        run(f"ip link add {name} type veth peer name wire netns {holder.pid}")
        run(f"ip link set {name} master switch up")
        run(f"{self.inside} ip address add 10.9.0.{number}/24 dev wire")
        run(f"{self.inside} ip link set wire up")
        run(f"{self.inside} ip link set lo up")

    def start(self, flags=FLAGS):
        launch = [sys.executable, "-m", "samerun", "launch", *flags.split(), JOB]
        with self.log.open("a") as log:
            command = [*self.inside.split(), "env", "-u", "GLOO_SOCKET_IFNAME", *launch]
            self.launcher = psutil.Popen(command, stdout=log, stderr=log)

    def kill(self):
        for process in [self.launcher, *self.launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.launcher.wait()

    def wait_for_checkpoint(self, replicas):
        """Wait until this site has saved a round in which that many replicas took part."""
        folder = self.folder / "run"

        def has_saved():
            assert self.launcher.poll() is None, self.log.read_text()
            newest = max(CheckpointDirectory(folder).steps(), default=0)
            rounds = _journal.read_rounds(folder / "journal.jsonl") if newest else {}
            return len(rounds.get(newest - 1, ())) == replicas

        wait_until(has_saved, f"a checkpoint of {replicas} replicas", 300)


def connect():
    Path("here").mkdir()
    run("ip link add switch type bridge")
    run("ip address add 10.9.0.9/24 dev switch")
    run("ip link set switch up")
    names = sorted(path.name for path in Path("sites").iterdir())
    return [Site(name, number) for number, name in enumerate(names, 1)]


@contextlib.contextmanager
def recording(path):
    """Write every packet that the bridge's ports carry to `path`."""
    is_over = threading.Event()

    def record():
        while True:
            try:
                file.write(tap.recv(1 << 17))
            except TimeoutError:
                if is_over.is_set():
                    return

    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL))
    tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
    tap.settimeout(0.2)
    with tap, open(path, "wb") as file:
        thread = threading.Thread(target=record, daemon=True)
        thread.start()
        yield
        is_over.set()
        thread.join()
        _, dropped = struct.unpack("II", tap.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
        assert dropped == 0


def main():
    sites = first, second, _ = connect()
    with recording("traffic"):
        for site in sites:
            site.start()
        first.wait_for_checkpoint(replicas=3)
        first.kill()
        second.wait_for_checkpoint(replicas=2)
        first.start()
        second.wait_for_checkpoint(replicas=3)
        (second.folder / "stop").touch()
        for site in sites:
            assert site.launcher.wait(300) == 0, site.log.read_text()
    with recording("control"), socket.create_server(("10.9.0.9", 7000)):
        send = [sys.executable, "-c", SEND, "here/basel.npy"]
        subprocess.run([*first.inside.split(), *send], check=True)


if __name__ == "__main__":
    main()
