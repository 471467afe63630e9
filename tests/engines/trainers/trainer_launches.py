"""Running a trainer's script: first on two processes, until it is killed, and then on one."""

import json
import sys
from pathlib import Path

from harness import ROOT

HERE = Path(__file__).parent
EXAMPLES = ROOT / "examples/frameworks"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def python(sandbox):
    # Entered from inside, or else safetensors' rename from a relative path crosses two mounts.
    return ["env", f"--chdir={sandbox.folder}", sys.executable]


def reports(sandbox, framework, launcher=()):
    sandbox.require(modules=[framework])
    script = HERE / f"in_{framework}.py"
    failing = ["sh", "-c", '! "$@"', "sh", *python(sandbox)]
    output = sandbox.run(*failing, *launcher, script, "two", env=OFFLINE)
    assert (sandbox.folder / "killed").exists(), output
    sandbox.run(*python(sandbox), script, "one", env=OFFLINE)
    two, one = (json.loads((sandbox.folder / f"{n}.json").read_text()) for n in ("two", "one"))
    return two | one


def example(sandbox, framework, *arguments):
    sandbox.require(modules=[framework])
    return sandbox.run(
        *python(sandbox), EXAMPLES / f"train_{framework}.py", *arguments, env=OFFLINE
    )
