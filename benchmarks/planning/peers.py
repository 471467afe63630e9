"""Each system of `largest`, at its most frugal. It yields after its imports, and after training.

The peers recompute every block, and have glibc give freed tensors back, as a tight plan does.
"""

import ctypes
import os

import torch
import torch.distributed as dist
from models import gpt
from ranks import loader_for, train
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from samerun.torch import plan_memory

STEPS = 2


def model_of(layers):
    torch.manual_seed(0)
    return gpt(width=768, layers=layers, rows=2, context=32)


def planned(layers, memory, folder):
    yield
    model = model_of(layers)
    try:
        plan = plan_memory(**model._asdict(), memory=memory)
    except ValueError:
        yield False
    yield bool(list(train(model, plan, STEPS, folder)))


def recomputing(net):
    for number, block in enumerate(net.blocks):
        net.blocks[number] = checkpoint_wrapper(block)
    return net


def stock_loop(model, net, backward, update):
    for step in loader_for(model).steps(STEPS):
        for micro in step.micro_batches:
            total, count = net(micro.batch)
            backward(total / count)
        update()
    return True


def with_adamw(model, net):
    optimizer = torch.optim.AdamW(net.parameters())
    return stock_loop(
        model, net, torch.Tensor.backward, lambda: (optimizer.step(), optimizer.zero_grad())
    )


def trim_heap():
    ctypes.CDLL(None).mallopt(-3, 64 << 10)


def ddp(layers, memory, folder):
    yield trim_heap()
    model = model_of(layers)
    net = recomputing(model.make_model())
    yield with_adamw(
        model, torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    )


def fsdp(layers, memory, folder):
    yield trim_heap()
    model, mesh = model_of(layers), init_device_mesh("cpu", (dist.get_world_size(),))
    with torch.device("meta"):
        net = recomputing(model.make_model())
    for part in (*net.blocks, net):
        fully_shard(part, mesh=mesh)
    for parameter in net.to_empty(device="cpu").parameters():
        parameter.detach().to_local().normal_(std=0.02)
    yield with_adamw(model, net)


def zero3(layers, memory, folder):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.init_distributed("gloo")
    yield trim_heap()
    model, small = model_of(layers), 1_000_000
    buckets = "reduce_bucket_size", "stage3_prefetch_bucket_size", "sub_group_size"
    zero = {"stage": 3, "stage3_max_live_parameters": small, "stage3_max_reuse_distance": 0}
    config = {
        "train_micro_batch_size_per_gpu": len(model.batch),
        "gradient_accumulation_steps": 1,
        "zero_optimization": zero | dict.fromkeys(buckets, small),
    }
    with deepspeed.zero.Init(config_dict_or_path=config):
        net = model.make_model()
    for block in net.blocks:  # ZeRO-3 frees weights that the other kind of checkpoint compares.
        recompute_reentrant(block)
    engine, *_ = deepspeed.initialize(
        model=net, optimizer=torch.optim.AdamW(net.parameters()), config=config
    )
    yield stock_loop(model, engine, lambda loss: (engine.backward(loss), engine.step()), tuple)


def recompute_reentrant(block):
    forward = block.forward
    block.forward = lambda x, *args, **kwargs: torch.utils.checkpoint.checkpoint(
        lambda x: forward(x, *args, **kwargs), x, use_reentrant=True
    )
