"""Refusing the settings of a `Trainer` that cannot be exact."""

from __future__ import annotations

from functools import partial
from typing import Any

import transformers

from samerun._errors import show
from samerun._loader.loader import Loader
from samerun._world import World
from samerun.torch._trainer_run import check_accumulation, refusal

NAME = "Trainer(exact=True)"
_refusal = partial(refusal, NAME)
_TO_SHARD = "Leave it out. To shard a model, use samerun.torch.Run."


def check_arguments(args: Any) -> None:
    check_accumulation(NAME, "gradient_accumulation_steps", args.gradient_accumulation_steps)
    if args.deepspeed:
        raise _refusal("DeepSpeed, which adds the gradients itself", _TO_SHARD)
    if args.fsdp:
        raise _refusal("the trainer's FSDP, which adds the gradients itself", _TO_SHARD)
    if args.fp16:
        raise _refusal("fp16=True, which scales the loss", "Pass bf16=True, or use float32.")
    if args.auto_find_batch_size:
        raise _refusal("auto_find_batch_size", "Turn it off, and lower the micro_batch_size.")
    if getattr(args, "sync_ref_model", False):
        raise _refusal("sync_ref_model, whose reference no checkpoint holds", "Turn it off.")
    if getattr(args, "activation_offloading", False):
        raise _refusal("activation_offloading", "Use activation checkpointing instead.")
    if any(name in str(args.optim).lower() for name in ("lomo", "layerwise")):
        raise _refusal(
            f"optim={show(args.optim.value)}, which steps before the gradients are added",
            "Choose another optimizer.",
        )


def check_trainer(trainer: Any, own_class: type) -> None:
    """Check what is known only once the trainer is made. Its environment can set these too."""
    check_arguments(trainer.args)
    accelerator, config = trainer.accelerator, trainer.accelerator.parallelism_config
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise _refusal("Accelerate's DeepSpeed or FSDP, which adds the gradients itself", _TO_SHARD)
    if trainer.get_tp_size() > 1 or (config and config.non_data_parallel_size > 1):
        raise _refusal("tensor, context or sequence parallelism", _TO_SHARD)
    if accelerator.mixed_precision not in ("no", "bf16"):
        raise _refusal(f"{accelerator.mixed_precision} mixed precision", "Use bf16 or float32.")
    if trainer.args.n_gpu > 1:
        raise _refusal(
            f"DataParallel over {trainer.args.n_gpu} GPUs",
            "Start a process for each, as with `samerun launch`, or set CUDA_VISIBLE_DEVICES.",
        )
    if (ranks := World.detect().world_size) != accelerator.num_processes:
        raise ValueError(
            f"This job has {ranks} ranks, but the trainer has joined {accelerator.num_processes}. "
            "To train on CPUs, pass use_cpu=True in its arguments."
        )
    for base in type(trainer).__mro__:
        if "get_train_dataloader" in vars(base) and base not in (own_class, transformers.Trainer):
            raise _refusal(
                f"{base.__name__}.get_train_dataloader, which makes the batches in its own way",
                "Remove that method, and pass the trainer a Loader that makes them.",
            )


def check_training_data(data: object) -> Loader:
    if not isinstance(data, Loader):
        raise TypeError(
            f"{NAME} takes its steps from a Loader, and train_dataset is a {type(data).__name__}. "
            "Pass samerun.Loader(data, global_batch_size=..., micro_batch_size=..., shuffle=True)."
        )
    return data
