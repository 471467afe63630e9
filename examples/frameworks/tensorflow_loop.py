"""A TensorFlow loop that resumes mid-epoch, alone or on the workers that TF_CONFIG names.

python examples/frameworks/tensorflow_loop.py runs/tensorflow
"""

import sys

import tensorflow as tf

import samerun as sr
from samerun.tensorflow import Position, distribute


def sample(number):
    x = sr.rng().normal(size=4).astype("float32")
    return {"x": x, "y": x.sum()}


def main(folder, strategy):
    data = sr.Dataset(range(203)).map(sample)
    loader = sr.Loader(data, global_batch_size=16, shuffle=True, seed=7)
    batches = distribute(loader, strategy)
    with strategy.scope():
        weights = tf.Variable(tf.zeros(4))

    def gradient(batch, mask):
        with tf.GradientTape() as tape:
            errors = tf.linalg.matvec(batch["x"], weights) - batch["y"]
            total = tf.reduce_sum(tf.where(mask, errors**2, 0))
        return tape.gradient(total, weights), tf.reduce_sum(tf.cast(mask, tf.float32))

    @tf.function(input_signature=batches.element_spec)
    def train(batch, mask):
        parts = strategy.run(gradient, (batch, mask))
        total, rows = (strategy.reduce("SUM", part, axis=None) for part in parts)
        weights.assign_sub(0.1 * total / rows)

    checkpoint = tf.train.Checkpoint(weights=weights, position=Position(loader))
    manager = tf.train.CheckpointManager(checkpoint, folder, max_to_keep=2)
    manager.restore_or_initialize()
    while loader.epoch < 3:
        for batch, mask in batches:
            train(batch, mask)
            if loader.world.rank == 0:
                manager.save()
    print("weights:", weights.numpy().round(2))


if __name__ == "__main__":
    main(sys.argv[1], tf.distribute.MultiWorkerMirroredStrategy())
