"""What the processes of test_keras.py do. Each scenario reports what the model was given."""

import json
import os
import runpy
import shutil
import signal
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np

import samerun as sr

ROWS = 79
GOLDEN = Path(__file__).parents[2] / "golden/keras-backup-v1"  # of fit(..., stop=7)


def sample(number):
    return np.array([number, np.random.randint(1000)], "f4"), np.array([number % 7], "f4")


def loader_of(kind="dataset", rows=ROWS, size=4, **options):
    data = sr.Dataset(range(rows)).map(sample)
    if kind == "mix":
        data = sr.Mix({"a": data, "b": data.select(range(9))}, weights={"a": 2, "b": 1})
    if kind == "stream":
        return sr.Loader(sr.Stream(lambda: range(rows)).map(sample), global_batch_size=size)
    return sr.Loader(data, global_batch_size=size, shuffle=True, seed=7, **options)


def new_model(**options):
    """A model whose own weights log each step's inputs, so the log is saved and restored too."""

    class Log(keras.layers.Layer):
        def build(self, shape):
            self.log = self.add_weight((64, 2), "zeros", trainable=False)

        def call(self, x, training=False):
            if training:
                # A digest of the rows that ignores their number. Whole numbers add exactly.
                digest = keras.ops.sum(x, axis=0, keepdims=True)
                self.log.assign(keras.ops.concatenate([self.log[1:], digest]))
            return x * 0.001

    dense = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input([2]), Log(), dense])
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse", **options)
    return model


def trained(model):
    log = keras.ops.convert_to_numpy(model.layers[0].log)
    return log[log.any(axis=1)].tolist()


def after(steps, action):
    left = iter(range(steps - 1, -(10**6), -1))
    return keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: next(left) or action()
    )


def fit(name, loader, *, stop=None, kill=None, epochs=2, size=None, spe=1, **options):
    model, batches = new_model(steps_per_execution=spe), Batches(loader, steps_per_epoch=size)
    callbacks = [Backup(FOLDER / name, batches, **options)] if name else []
    if stop:
        callbacks.append(after(stop, lambda: setattr(model, "stop_training", True)))
    if kill:
        callbacks.append(after(kill, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    history = model.fit(batches, epochs=epochs, callbacks=callbacks, verbose=0)
    weights = [keras.ops.convert_to_numpy(w).tolist() for w in model.trainable_weights]
    step = loader.state_dict()["step"]
    return {"log": trained(model), "epochs": history.epoch, "step": step, "weights": weights}


def resumed(name, stop, make=loader_of, **options):
    return [fit(name, make(), stop=stop, **options), fit(name, make(), **options)]


def measured(loader):
    model = new_model(weighted_metrics=["mae"])
    return [model.evaluate(Batches(loader), verbose=0) for _ in range(2)]


def refusal(action):
    try:
        action()
    except ValueError as error:
        return str(error)


def by_hand():
    first, second = loader_of(), loader_of()
    fit(None, first, stop=7)
    second.load_state_dict(first.state_dict())
    return fit(None, second)


def validated():
    model, validation = new_model(metrics=["mae"]), loader_of(rows=10, last_batch="pad")
    train = Batches(loader_of(rows=3))
    history = model.fit(train, validation_data=Batches(validation), epochs=2, verbose=0)
    x, y = map(np.concatenate, zip(*loader_of(rows=10), strict=True))
    return {
        "log": trained(model),
        "reported": [history.history[name][-1] for name in ("val_loss", "val_mae")],
        "expected": model.evaluate(x, y, verbose=0),
        "predicted": model.predict(Batches(validation), verbose=0).tolist(),
        "outputs": model.predict(x, batch_size=4, verbose=0).tolist(),
    }


def changed():
    fit("changed", loader_of(), stop=7)
    error = refusal(lambda: fit("changed", loader_of(rows=12)))
    return error, fit("changed", loader_of(rows=12), on_change="next_epoch")


def golden():
    import h5py

    def open_backup(folder, mode="r"):
        return h5py.File(folder / "backup.weights.h5", mode)

    fit("written", loader_of(), stop=7)
    with open_backup(GOLDEN) as old, open_backup(FOLDER / "written", "r+") as new:
        notes = [json.loads(file.attrs["samerun"]) for file in (old, new)]
        new.attrs["samerun"] = json.dumps({"version": 2})
    shutil.copytree(GOLDEN, FOLDER / "golden")
    newer = refusal(lambda: fit("written", loader_of()))
    return {"notes": notes, "newer": newer, "resumed": fit("golden", loader_of())}


def alone():
    skips = [range(3, 5), range(18, 22)]
    yield "whole", lambda: fit(None, loader_of(workers=1))
    yield "by hand", by_hand
    for stop in (7, 19, 20):
        yield f"stop {stop}", lambda stop=stop: resumed(f"stop{stop}", stop)
    yield "skips", lambda: resumed("skips", 7, lambda: loader_of(skip_steps=skips))
    for kind in ("mix", "stream"):
        yield kind, lambda kind=kind: resumed(kind, 7, lambda: loader_of(kind), size=15)
    yield "whole stream", lambda: fit(None, loader_of("stream"))
    if BACKEND != "torch":
        yield "groups", lambda: resumed("groups", 2, spe=3)
    yield "validated", validated
    yield "changed", changed
    yield "golden", golden
    batches = Batches(loader_of())
    yield "class_weight", lambda: refusal(lambda: new_model().fit(batches, class_weight={0: 2}))
    yield "bare", lambda: refusal(lambda: new_model().fit(loader_of()))
    yield "example", lambda: runpy.run_path(EXAMPLE)["main"](FOLDER / "example")
    if BACKEND != "tensorflow":
        yield "resized", lambda: fit("killed", loader_of(size=8, last_batch="pad"))


def together():
    yield "padded", lambda: measured(loader_of(rows=9, last_batch="pad"))
    yield "kept", lambda: refusal(lambda: measured(loader_of(rows=11))) or measured(EARLY)
    padded = Batches(loader_of(last_batch="pad"))
    yield "metrics", lambda: refusal(lambda: new_model(metrics=["mae"]).evaluate(padded))
    yield "empty", lambda: refusal(lambda: measured(loader_of(rows=9)))
    yield "whole", lambda: fit(None, loader_of(size=8, last_batch="pad"))
    yield "apart", lambda: [fit(f"apart{RANK}", loader_of(rows=8)), refusal(apart)][1]


def apart():
    fit(f"apart{RANK}", loader_of(rows=8))


def join():
    if BACKEND == "torch":
        import torch.distributed

        address = f"file://{FOLDER}/store"
        torch.distributed.init_process_group("gloo", address, rank=RANK, world_size=2)
    else:
        import jax

        jax.distributed.initialize("127.0.0.1:7100", 2, RANK, cluster_detection_method="deactivate")
        keras.distribution.set_distribution(keras.distribution.DataParallel())


if __name__ == "__main__":
    import keras

    from samerun.keras import Backup, Batches

    FOLDER, BACKEND, MODE = Path(sys.argv[1]), keras.backend.backend(), sys.argv[2]
    EXAMPLE = str(Path(__file__).parents[3] / "examples/frameworks/keras_fit.py")
    EARLY = loader_of(rows=11)  # made before the processes have joined
    if MODE != "alone":
        RANK = int(MODE)
        join()
    warnings.filterwarnings("error", category=UserWarning, module="keras|samerun")
    report = {}
    for name, scenario in alone() if MODE == "alone" else together():
        try:
            report[name] = scenario()
        except Exception:
            report[name] = {"failed": traceback.format_exc()}
    (FOLDER / f"{MODE}.json").write_text(json.dumps(report))
    if MODE != "alone":
        fit("killed", loader_of(size=8, last_batch="pad"), kill=14, every_steps=3)
