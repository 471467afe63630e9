"""Shuffled batches of 256 from 500,000 `Example`s of 64 floats and a label, in 8 files.

Both contenders verify the checksums. samerun's loop is `for batch in loader`.
"""

from functools import partial

from pipelines import workloads
from pipelines.harness import FIRST, LATER, Contender, Race, samerun_epochs, tf_records

ROWS, BATCH = workloads.scaled(500_000), 256


def figures():
    ours = partial(samerun_epochs, suffix="tfrecord", batch_size=BATCH)
    contenders = {
        "samerun": Contender(ours, ({"workers": 0}, {"workers": 2})),
        "tf.data": Contender(
            tf_data,
            (
                {"shards": "interleaved", "buffer_size": 10_000, "autotune": False},
                {"shards": "interleaved", "buffer_size": 10_000, "autotune": True},
                {"shards": "interleaved", "buffer_size": 1000, "autotune": False},
                {"shards": "one by one", "buffer_size": 10_000, "autotune": False},
                {"shards": "one by one", "buffer_size": 10_000, "autotune": True},
                {"shards": "in parallel", "buffer_size": 10_000, "autotune": True},
            ),
        ),
    }
    race = Race("TFRecord", contenders, workloads.tfrecord, ROWS, id_column="label")
    yield from race.rates()
    yield race.ratio(FIRST, ["tf.data"], 1.0)
    yield race.ratio(LATER, ["tf.data"], 3)


def tf_data(folder, autotune, **shuffling):
    import tensorflow as tf

    features = {
        "x": tf.io.FixedLenFeature([64], tf.float32),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    options = tf.data.Options()
    options.autotune.enabled = autotune  # Its bookkeeping costs something for every record.
    batches = tf_records(folder, **shuffling).batch(BATCH)
    batches = batches.map(
        lambda records: tf.io.parse_example(records, features),
        num_parallel_calls=tf.data.AUTOTUNE if autotune else 2,
        deterministic=False,
    )
    batches = batches.prefetch(tf.data.AUTOTUNE if autotune else 8).with_options(options)
    while True:
        yield batches
