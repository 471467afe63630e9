"""One worker of test_tensorflow.py, with two replicas. It ends by SIGKILL, after a checkpoint."""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import tensorflow as tf

import samerun as sr
from samerun.tensorflow import Position, dataset, distribute

folder, rank = Path(sys.argv[1]), json.loads(os.environ["TF_CONFIG"])["task"]["index"]
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
strategy = tf.distribute.MultiWorkerMirroredStrategy()


def loader_of(**options):
    data = sr.Dataset(range(21)).map(lambda i: {"id": i, "ragged": [i] * (i % 3), "text": str(i)})
    return sr.Loader(data, global_batch_size=10, shuffle=True, seed=7, **options)


def passes(loader, strategy):
    """Yield the real rows of each global batch of two epochs, gathered from all replicas."""
    batches = distribute(loader, strategy)

    @tf.function(input_signature=batches.element_spec)
    def gather(batch, mask):
        ids = strategy.run(lambda batch, mask: tf.where(mask, batch["id"], -1), (batch, mask))
        return strategy.gather(ids, axis=0)

    for _ in range(2):
        for batch, mask in batches:
            yield [i for i in gather(batch, mask).numpy().tolist() if i >= 0]


report = {
    "keep": list(passes(loader_of(), strategy)),
    "pad": list(passes(loader_of(last_batch="pad"), strategy)),
    "micro": list(passes(loader_of(micro_batch_size=3), strategy)),
    "plain": [batch["id"].numpy().tolist() for batch in dataset(loader_of(last_batch="drop"))],
}
mirrored = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
alone = distribute(loader_of(world=sr.World(rank, 2)), mirrored)
report["replicas"] = [
    [tf.boolean_mask(ids, mask).numpy().tolist() for ids, mask in zip(*pieces, strict=True)]
    for pieces in ((batch["id"].values, mask.values) for batch, mask in alone)
]
example = Path(__file__).parents[3] / "examples/frameworks/tensorflow_loop.py"
runpy.run_path(str(example))["main"](folder / "example", strategy)
(folder / f"{rank}.json").write_text(json.dumps(report))

loader = loader_of()
for step, _ in enumerate(passes(loader, strategy), 1):
    if step == 4:
        tf.train.Checkpoint(position=Position(loader)).write(folder / f"killed{rank}")
    if step == 5:
        sys.stdout.flush()
        os.kill(os.getpid(), signal.SIGKILL)
