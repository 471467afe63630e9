"""The attributes and arguments of DeepSpeed's engine that samerun relies on."""

from __future__ import annotations

import inspect

from samerun._compat import DEEPSPEED

FEATURE = "samerun.deepspeed"

_ATTRIBUTES = (
    *("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "data_parallel_group"),
    *("global_steps", "loaded_checkpoint_dp_world_size", "step"),
)
_ARGUMENTS = {
    "save_checkpoint": {"save_dir", "client_state"},
    "load_checkpoint": {"load_dir", "load_module_only"},
}


def check_engine(engine: object) -> None:
    deepspeed = DEEPSPEED.load(FEATURE)
    DEEPSPEED.require_of(engine, FEATURE, *_ATTRIBUTES, *_ARGUMENTS)
    for method, names in _ARGUMENTS.items():
        signature = inspect.signature(getattr(deepspeed.DeepSpeedEngine, method))
        if missing := names - signature.parameters.keys():
            raise DEEPSPEED.refusal(FEATURE, f"lacks {method}({min(missing)}=)")
