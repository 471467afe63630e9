"""Train a byte-level GPT on a text file. Stop it at any time, and go on with any number of ranks.

python examples/gpt.py book.txt
samerun launch -n 2 examples/gpt.py book.txt
torchrun --nproc-per-node 3 examples/gpt.py book.txt --fsdp
"""

import argparse

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

import samerun as sr
from samerun.torch import Run, init

CONTEXT, WIDTH, HEADS, LAYERS = 64, 96, 4, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1))
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH),
            nn.Dropout(0.1),
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, 256, bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens) + self.positions))


parser = argparse.ArgumentParser()
parser.add_argument("text", help="any file; each byte is a token")
parser.add_argument("--folder", default="runs/gpt")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--fsdp", action="store_true", help="shard the model; needs a launcher")
args = parser.parse_args()

device = init()
sr.seed_all(0)
model, mesh = Gpt().to(device), None
if args.fsdp:
    mesh = init_device_mesh(device.type, (sr.World.detect().world_size,), mesh_dim_names=("dp",))
    for part in (*model.blocks[:LAYERS], model):
        fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: min((step + 1) / 20, (20 / (step + 1)) ** 0.5)
)

data = sr.tokens(args.text, length=CONTEXT + 1, dtype="uint8")
held_out = min(240, len(data) // 10 + 1)
sizes = {"global_batch_size": 24, "micro_batch_size": 4, "output": "torch"}
training = sr.Loader(data.select(range(held_out, len(data))), shuffle=True, seed=7, **sizes)
validation = sr.Loader(data.select(range(held_out)), **sizes)


def loss_fn(batch):
    logits, targets = model(batch[:, :-1].long()), batch[:, 1:].long().flatten()
    return functional.cross_entropy(logits.flatten(0, 1), targets, reduction="sum"), len(targets)


def sums(batch):
    loss, tokens = loss_fn(batch)
    return {"loss": loss, "tokens": tokens}


run = Run(
    args.folder,
    model=model,
    optimizer=optimizer,
    loader=training,
    extras={"scheduler": scheduler},
    checkpoint_every=50,
    mesh=mesh,
)
for step in run.steps(until=args.steps):
    loss = run.backward(step, loss_fn)
    run.clip_grad_norm(1.0)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    if step.number % 20 == 0 and training.world.rank == 0:
        print(f"step {step.number}: loss {loss:.4f}")

totals = run.evaluate(validation, sums)
path, digest = run.export(), run.digest()
if training.world.rank == 0:
    print(f"validation loss {totals['loss'] / totals['tokens']:.4f}")
    print(f"wrote {path}")
    print(f"digest {digest}")
