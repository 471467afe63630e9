"""Learn embeddings that put a bank's customer queries near others with the same intent.

The loss compares each query with all others in the global batch, at a learned temperature. The
score is how often a held-out query has the intent of its nearest training query.

It reads `train.csv` of BANKING77 (PolyAI; Casanueva et al., 2020, CC BY 4.0). Kill it at any time
and start it again, on any number of ranks: it ends on the same digest and the same score.

python examples/contrastive.py train.csv
samerun launch -n 2 examples/contrastive.py train.csv
"""

import argparse
import re
import zlib

import torch
from torch import nn
from torch.nn import functional

import samerun as sr
from samerun.torch import Run, init, predict

BUCKETS, LENGTH, WIDTH = 8192, 128, 64


def pieces(text):
    """Hash the four-letter pieces of each word to numbers from 1, and pad them with 0."""
    words = [f"<{word}>" for word in re.findall(r"\w+", text.lower())]
    found = [word[start : start + 4] for word in words for start in range(max(1, len(word) - 3))]
    ids = [1 + zlib.crc32(piece.encode()) % (BUCKETS - 1) for piece in found[:LENGTH]]
    return torch.tensor(ids + [0] * (LENGTH - len(ids)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(BUCKETS, WIDTH, padding_idx=0)
        nn.init.normal_(self.bag.weight, std=0.1)
        self.dropout = nn.Dropout(0.1)
        self.log_temperature = nn.Parameter(torch.tensor([0.1]).log())

    def forward(self, ids):
        return functional.normalize(self.dropout(self.bag(ids)))


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("queries", help="CSV with the columns text and category")
parser.add_argument("--folder", default="runs/contrastive")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

device = init()
sr.seed_all(0)
model = Encoder().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

queries = sr.read(args.queries)
names = sorted({row["category"] for row in queries})
data = queries.map(lambda row: (pieces(row["text"]), names.index(row["category"])))
splits = data.split({"train": 0.9, "held_out": 0.1})
batches = {"global_batch_size": 512, "micro_batch_size": 128, "output": "torch"}
loader = sr.Loader(splits["train"], shuffle=True, last_batch="drop", **batches)


def encode(batch):  # one micro-batch
    ids, intents = batch
    return model(ids), intents


def contrastive_loss(embeddings, intents):  # the whole global batch
    itself = torch.eye(len(intents), dtype=torch.bool, device=device)
    logits = embeddings @ embeddings.T / model.log_temperature.exp()
    log_chances = logits.masked_fill(itself, -torch.inf).log_softmax(1)
    return -log_chances[(intents[:, None] == intents) & ~itself].mean()


def held_out_accuracy():
    known, known_intents = predict(model, sr.Loader(splits["train"], **batches), encode)
    new, intents = predict(model, sr.Loader(splits["held_out"], **batches), encode)
    nearest = (new @ known.T).argmax(1)
    return (known_intents[nearest] == intents).double().mean()


run = Run(args.folder, model=model, optimizer=optimizer, loader=loader, checkpoint_every=20)
for step in run.steps(until=args.epochs * len(loader)):
    loss = run.backward(step, encode, global_loss=contrastive_loss)
    optimizer.step()
    optimizer.zero_grad()
    run.log({"temperature": model.log_temperature.exp()})
    if (step.number + 1) % len(loader) == 0:
        accuracy = held_out_accuracy()
        run.log({"held_out_accuracy": accuracy})
        if loader.world.rank == 0:
            print(f"epoch {step.epoch}: loss {loss:.4f}, held-out accuracy {accuracy:.1%}")

if loader.world.rank == 0:
    print(f"digest {run.digest()}")
