"""Train the GPT of gpt.py by DiLoCo: replicas train apart, and meet only once in many steps.

Each replica has its own part of the text and its own AdamW. Nesterov momentum applies their mean
change. Stop it at any time, and go on with any number of ranks.

python examples/diloco.py book.txt
samerun launch -n 2 examples/diloco.py book.txt
"""

import argparse

import torch
from torch import nn
from torch.nn import functional

import samerun as sr
from samerun.torch import Replicas, init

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


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", help="any file; each byte is a token")
parser.add_argument("--folder", default="runs/diloco")
parser.add_argument("--replicas", type=int, default=2)
parser.add_argument("--rounds", type=int, default=10)
parser.add_argument("--local-steps", type=int, default=30)
parser.add_argument("--bits", type=int, choices=(8, 16), help="send the changes as integers")
args = parser.parse_args()

device = init()
sr.seed_all(0)
model = Gpt().to(device)
outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)

data = sr.tokens(args.text, length=CONTEXT + 1, dtype="uint8")
held_out = min(240, len(data) // 10 + 1)
sizes = {"global_batch_size": 12, "output": "torch"}
parts = [data.select(range(held_out + n, len(data), args.replicas)) for n in range(args.replicas)]
loaders = {f"part{n}": sr.Loader(part, shuffle=True, **sizes) for n, part in enumerate(parts)}
validation = sr.Loader(data.select(range(held_out)), micro_batch_size=4, **sizes)


def loss_fn(batch):
    logits, targets = model(batch[:, :-1].long()), batch[:, 1:].long().flatten()
    return functional.cross_entropy(logits.flatten(0, 1), targets, reduction="sum"), len(targets)


def sums(batch):
    loss, tokens = loss_fn(batch)
    return {"loss": loss, "tokens": tokens}


def clip_and_set_the_rate(local):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    step = local.number + 1
    local.optimizer.param_groups[0]["lr"] = 3e-3 * min(step / 20, (20 / step) ** 0.5)


replicas = Replicas(
    args.folder,
    model=model,
    optimizer=outer,
    loaders=loaders,
    local_optimizer=torch.optim.AdamW,
    keep_local_state=True,
    weighting="equal",
    bits=args.bits,
    checkpoint_every=2,
)
is_first_rank = sr.World.detect().rank == 0
for round in replicas.rounds(until=args.rounds):
    loss = replicas.train(
        round, loss_fn, steps=args.local_steps, before_update=clip_and_set_the_rate
    )
    outer.step()
    outer.zero_grad()
    if is_first_rank:
        print(f"round {round.number}: loss {loss:.4f}")

totals = replicas.evaluate(validation, sums)
path, digest = replicas.export(), replicas.digest()
if is_first_rank:
    print(f"validation loss {totals['loss'] / totals['tokens']:.4f}")
    print(f"wrote {path}")
    print(f"digest {digest}")
