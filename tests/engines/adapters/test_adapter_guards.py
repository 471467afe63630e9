"""Each adapter refuses a release that is too old or lacks a name, and a URL for a folder."""

import sys

import pytest

pytestmark = pytest.mark.engines

PRELUDE = """
import pathlib, pytest, samerun as sr

def loader():
    return sr.Loader(range(8), global_batch_size=4)

def refused(call, *expected, without=None, old=None, kind=RuntimeError):
    with pytest.MonkeyPatch.context() as patch:
        if without:
            patch.delattr(*without)
        if old:
            patch.setattr(old, "__version__", "0.1.0")
            expected = (*expected, "0.1.0, which is older than")
        with pytest.raises(kind) as caught:
            call()
    assert all(text in str(caught.value) for text in expected), caught.value
    assert not pathlib.Path("s3:").exists()
"""

TRAINERS = """
import accelerate, lightning.pytorch as pl, torch, transformers
from lightning.pytorch.utilities.combined_loader import CombinedLoader
import samerun.accelerate, samerun.lightning, samerun.transformers

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def training_step(self, batch):
        return self.weight.sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

def fit():
    pl.Trainer(accelerator="cpu", logger=False, max_steps=1).fit(Model(), loader())

module = lambda: samerun.lightning.DataModule(loader())
refused(module, "samerun.lightning cannot run on lightning", old=pl)
refused(module, "lacks Trainer.ckpt_path", without=(pl.Trainer, "ckpt_path"))
loop = pl.loops.fit_loop
refused(fit, "A Loader under Lightning", "_FitLoop.on_advance_start", without=(loop, "_FitLoop"))
refused(fit, "_load_state_dicts", without=(CombinedLoader, "_load_state_dicts"))

def trainer(folder="out"):
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[])
    return samerun.transformers.Trainer(Model(), arguments, train_dataset=loader())

refused(trainer, "samerun.transformers cannot run on", old=sys.modules["transformers"])
hook = "get_resumed_dataloader"
refused(trainer, f"lacks transformers.Trainer.{hook}", without=(transformers.Trainer, hook))
refused(lambda: trainer("s3://b/run"), "s3://b/run is a URL", kind=ValueError)

accelerator = accelerate.Accelerator(cpu=True)
prepare = lambda: samerun.accelerate.prepare(accelerator, loader())
refused(prepare, "samerun.accelerate cannot run on accelerate", old=accelerate)
refused(prepare, "lacks Accelerator._schedulers", without=(accelerator, "_schedulers"))
"""

OTHERS = """
import jax, keras, tensorflow as tf
import samerun.jax, samerun.keras, samerun.tensorflow

position = lambda: samerun.tensorflow.Position(loader())
refused(lambda: samerun.tensorflow.dataset(loader()), "samerun.tensorflow.dataset", old=tf)
refused(position, "samerun.tensorflow.Position", old=tf)
refused(
    lambda: samerun.tensorflow.dataset(loader()),
    "lacks tensorflow.data.experimental.to_variant",
    without=(tf.data.experimental, "to_variant"),
)

refused(lambda: samerun.jax.steps(loader(), None), "samerun.jax cannot run on jax", old=jax)
refused(sr.World.detect, "global_state", without=(jax._src.distributed, "global_state"))

refused(lambda: samerun.keras.Batches(loader()), "samerun.keras.Batches", old=keras)
batches, model = samerun.keras.Batches(loader()), keras.Sequential([keras.Input([1])])
backup = samerun.keras.Backup("backup", batches)
backup.set_model(model)
refused(backup.on_train_begin, "_initial_epoch", without=(model, "_initial_epoch"))
for url in ("s3://b/run", pathlib.Path("s3://b/run")):
    refused(lambda: samerun.keras.Backup(url, batches), "s3://b/run is a URL", kind=ValueError)
"""

RAY = """
import ray
from samerun._launch.ray.engine import connected

refused(connected("local", local_cpus=1).__enter__, "--on ray cannot run on ray", old=ray)
"""


@pytest.mark.parametrize(
    ("modules", "program"),
    [
        (["accelerate", "lightning", "transformers"], TRAINERS),
        (["jax", "keras", "tensorflow"], OTHERS),
        (["ray"], RAY),
    ],
    ids=["trainers", "tensorflow, keras and jax", "ray"],
)
def test_an_adapter_says_what_its_framework_lacks(sandbox, modules, program):
    sandbox.require(modules=modules)
    script = f"import sys{PRELUDE}{program}print('all refused')"
    assert "all refused" in sandbox.run(sys.executable, "-c", script, env={"HF_HUB_OFFLINE": "1"})
