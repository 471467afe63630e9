"""The largest GPT that 2 ranks train when the kernel lets each allocate 1 GB more than its imports.

The GPT has a width of 768, so 7.1 million parameters a layer. Each system takes two steps of AdamW
in float32, with three micro-batches a rank, and the layers are found by bisection. `peers` has
their settings. The limit (RLIMIT_DATA) does not count mapped files.
"""

import bisect
import importlib.util

from planning.ranks import capped, launch

from measure import Figure

MEMORY, MOST_LAYERS, LAYER_PARAMETERS = 1_000_000_000, 31, 7_087_872
SYSTEMS = {
    "planned": "samerun",
    "ddp": "DDP",
    "fsdp": "stock FSDP2",
    "zero3": "DeepSpeed ZeRO-3",
}


def figures():
    for system, name in SYSTEMS.items():
        if system == "zero3" and not importlib.util.find_spec("deepspeed"):
            print("DeepSpeed is left out. To measure it: pip install deepspeed")
            continue
        layers = most_layers(system)
        size = layers * LAYER_PARAMETERS / 1e6
        yield Figure(f"largest GPT in 1 GB a rank: {name}", size, "M", detail=f"{layers} layers")


def most_layers(system):
    def fails(layers):
        may_fail = system != "planned"  # A plan must be refused, or else fit.
        return not launch(2, capped, may_fail=may_fail, system=system, layers=layers, memory=MEMORY)

    return bisect.bisect_left(range(1, MOST_LAYERS + 1), True, key=fails)
