"""Keras 3 on any back end. Stop it at any time and run it again: it goes on at the same step.

KERAS_BACKEND=jax python examples/frameworks/keras_fit.py runs/keras
"""

import sys

import keras
import numpy as np

import samerun as sr
from samerun.keras import Backup, Batches


def sample(number):
    x = sr.rng().normal(size=4).astype("float32")
    return x, x.sum(keepdims=True)


def main(folder):
    data = sr.Dataset(range(203)).map(sample).split({"train": 0.8, "validation": 0.2})
    train = Batches(sr.Loader(data["train"], global_batch_size=16, shuffle=True, seed=7))
    validation = Batches(sr.Loader(data["validation"], global_batch_size=16))

    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse", weighted_metrics=["mae"])
    backup = Backup(folder, train, every_steps=5)
    model.fit(train, validation_data=validation, epochs=3, callbacks=[backup], verbose=2)
    print("error:", np.round(model.evaluate(validation, verbose=0)[1], 3))


if __name__ == "__main__":
    main(sys.argv[1])
