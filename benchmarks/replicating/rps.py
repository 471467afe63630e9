"""RPS: 16 workers on Fashion-MNIST average their weights after each step, over links that lose.

The loss is the mean, over the workers, of the test loss of each one's own model. The rate is
constant, since one that fell to 0 would let the workers agree by the end whatever is lost. The loss
then jumps by more than 1% from round to round, so a run is scored at ten rounds of its last third.
"""

import functools
import operator
import statistics
import tempfile

from replicating.common import fashion, for_each_seed, has_fashion, mean_and_each

from measure import Figure

WORKERS, BATCH, ROUNDS, RATE = 16, 32, 600, 0.1
SCORED = range(419, ROUNDS, 20)


def figures():
    if not has_fashion():
        return
    curves = for_each_seed(own_losses, (0.0, 0.1, 0.4))
    for when, score in ("ten rounds", statistics.mean), ("the last round", operator.itemgetter(-1)):
        losses = {share: list(map(score, each)) for share, each in curves.items()}
        for share in (0.1, 0.4):
            pairs = zip(losses[share], losses[0.0], strict=True)
            worst = max(100 * (lossy / whole - 1) for lossy, whole in pairs)
            detail = f"{mean_and_each(losses[share])} against {mean_and_each(losses[0.0])}"
            work = f"loss added by losing {share:.0%}: {when}, worst seed"
            yield Figure(work, worst, "%", at_most=1 if share == 0.1 else None, detail=detail)


def own_losses(seed, lost_share):
    import torch
    from torch import nn
    from torch.utils.data import TensorDataset

    import samerun as sr
    from samerun.torch import Replicas

    sr.seed_all(seed)
    model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    outer, (images, labels) = torch.optim.SGD(model.parameters(), lr=1.0), fashion("train")
    order = {"global_batch_size": BATCH, "shuffle": True, "seed": seed, "last_batch": "drop"}
    shards = zip(images.chunk(WORKERS), labels.chunk(WORKERS), strict=True)
    loaders = {str(n): sr.Loader(TensorDataset(*shard), **order) for n, shard in enumerate(shards)}
    test = sr.Loader(TensorDataset(*fashion("t10k")), global_batch_size=2000)

    def loss_fn(batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def sums(batch):
        return {"loss": loss_fn(batch) * len(batch[1]), "rows": len(batch[1])}

    options = {"model": model, "optimizer": outer, "loaders": loaders, "checkpoint_every": None}
    options |= {"local_optimizer": functools.partial(torch.optim.SGD, lr=RATE)}
    tests, losses = dict.fromkeys(loaders, test), []
    with tempfile.TemporaryDirectory() as folder:
        replicas = Replicas(folder, lost_share=lost_share, seed=seed, **options)
        for round in replicas.rounds(until=ROUNDS):
            replicas.train(round, loss_fn, steps=1)
            outer.step()
            outer.zero_grad()
            if round.number in SCORED:
                totals = replicas.evaluate(tests, sums, own_weights=lost_share > 0).values()
                losses.append(statistics.mean(each["loss"] / each["rows"] for each in totals))
    return losses
