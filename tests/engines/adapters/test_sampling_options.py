"""Each adapter follows weights, lengths and changing batch sizes, or refuses them by name."""

import sys

import pytest

pytestmark = pytest.mark.engines

PRELUDE = """
import numpy as np, pytest, samerun as sr

LENGTHS = np.arange(22) * 7 % 11
SIZES = {0: 4, 3: 8}

def loader(data=range(22), **options):
    return sr.Loader(data, **{"global_batch_size": SIZES, "lengths": LENGTHS, **options})

def batches(until, **options):
    return [step.ids.tolist() for step in loader(**options).steps(until)]
"""

TRAINERS = """
import accelerate, lightning.pytorch as pl, torch, transformers
import samerun.accelerate, samerun.lightning, samerun.transformers

seen, expected = [], batches(9, weights=LENGTHS)

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def forward(self, ids):
        seen.append(ids.tolist())
        return {"loss": self.weight.sum()}
    def training_step(self, batch):
        return self(batch)["loss"]
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

def fit(data, steps, checkpoint=None):
    trainer = pl.Trainer(accelerator="cpu", logger=False, max_steps=steps, max_epochs=-1)
    trainer.fit(Model(), data, ckpt_path=checkpoint)
    trainer.save_checkpoint("last.ckpt")

with pytest.raises(TypeError, match="global_batch_size.*DataModule"):
    fit(loader(), 1)
fit(samerun.lightning.DataModule(loader(weights=LENGTHS)), 4)
fit(samerun.lightning.DataModule(loader(weights=LENGTHS)), 9, "last.ckpt")
assert seen == expected, seen

seen.clear()
for steps, checkpoint in (4, None), (9, "out/checkpoint-4"):
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[], max_steps=steps)
    data = loader(sr.Dataset(range(22)).map(lambda i: {"ids": i}), weights=LENGTHS)
    samerun.transformers.Trainer(Model(), arguments, train_dataset=data).train(checkpoint)
assert seen == expected, seen

accelerator = accelerate.Accelerator(cpu=True)
prepared = samerun.accelerate.prepare(accelerator, loader(last_batch="pad"))
found = [(batch.tolist(), prepared.remainder) for _ in range(2) for batch in prepared]
assert found == list(zip(batches(8, last_batch="pad"), [-1, -1, -1, -1, 2, -1, -1, 6]))
prepared = samerun.accelerate.prepare(accelerator, loader(), training=False)
assert torch.cat(list(prepared)).tolist()[:22] == list(range(22))
with pytest.raises(ValueError, match="weights="):
    samerun.accelerate.prepare(accelerator, loader(weights=LENGTHS), training=False)
"""

OTHERS = """
import jax, keras, tensorflow as tf
import samerun.jax, samerun.keras, samerun.tensorflow

sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
for call in (
    lambda: samerun.jax.steps(loader(), sharding),
    lambda: samerun.keras.Batches(loader()),
    lambda: samerun.tensorflow.dataset(loader()),
    lambda: samerun.tensorflow.distribute(loader(), tf.distribute.get_strategy()),
):
    with pytest.raises(ValueError, match="one batch size.*global_batch_size={0: 4, 3: 8}"):
        call()

options = {"global_batch_size": 8, "weights": LENGTHS, "last_batch": "pad"}
steps = samerun.jax.steps(loader(**options), sharding)
assert [step.batch.tolist() for step in steps] == batches(3, **options)
rows = samerun.tensorflow.dataset(loader(**options))
assert [batch.numpy().tolist() for batch in rows] == batches(3, **options)

model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
with pytest.raises(ValueError, match="predict.*weights="):
    model.predict(samerun.keras.Batches(loader(**options)))
with pytest.raises(ValueError, match="predict.*lengths="):
    model.predict(samerun.keras.Batches(loader(global_batch_size=8)))
"""


@pytest.mark.parametrize(
    ("modules", "program"),
    [
        (["accelerate", "lightning", "transformers"], TRAINERS),
        (["jax", "keras", "tensorflow"], OTHERS),
    ],
    ids=["trainers", "tensorflow, keras and jax"],
)
def test_an_adapter_follows_the_options_or_refuses_them(sandbox, modules, program):
    sandbox.require(modules=modules)
    script = f"{PRELUDE}{program}print('all done')"
    assert "all done" in sandbox.run(sys.executable, "-c", script, env={"HF_HUB_OFFLINE": "1"})
