"""Shuffled batches of 64 from 8,000 JPEGs of about 320 x 256: decode, crop to 224, flip half.

samerun and webdataset read 8 tars, tf.data 8 TFRecord files, and `DataLoader` loose files. Every
decoder keeps its default accuracy. TensorFlow's default is the fast, inexact inverse DCT, and it
can decode the crop alone; the others decode the whole image with the exact one. samerun's loop
is `for batch in loader`.
"""

import random
from functools import partial
from pathlib import Path

import numpy as np

from pipelines import workloads
from pipelines.harness import FIRST, LATER, Contender, Race, data_loader, samerun_epochs, tf_records

ROWS, BATCH, SIDE = workloads.scaled(8000), 64, 224
BUFFER_SIZE = 1000


def figures():
    ours = partial(samerun_epochs, suffix="tar", batch_size=BATCH, transform=augment)
    workers = ({"workers": 2}, {"workers": 0})
    contenders = {
        "samerun": Contender(ours, workers),
        "tf.data": Contender(tf_data, ({"decodes": "crop"}, {"decodes": "whole"})),
        "DataLoader": Contender(loose_files, workers),
        "webdataset": Contender(web_dataset, workers),
    }
    race = Race("JPEG", contenders, workloads.jpeg, ROWS, id_column="cls")
    peers = [name for name in contenders if name != "samerun"]
    yield from race.rates()
    yield race.ratio(FIRST, peers, 1.0)
    yield race.ratio(LATER, peers, 1.15)
    # No targets: the peers that decode the same pixels as samerun.
    yield race.ratio(FIRST, ["DataLoader", "webdataset"])
    yield race.ratio(LATER, ["DataLoader", "webdataset"])


def augment(sample):
    image = sample["jpg"]
    top, left = (random.randrange(size - SIDE + 1) for size in image.shape[:2])
    crop = image[top : top + SIDE, left : left + SIDE]
    return {"image": crop[:, ::-1] if random.random() < 0.5 else crop, "cls": sample["cls"]}


def decode_and_augment(sample):
    import simplejpeg  # faster than Pillow

    return augment({"jpg": simplejpeg.decode_jpeg(sample["jpg"]), "cls": int(sample["cls"])})


def collate(samples):
    """Stack into tensors. In a worker the images go straight into shared memory, as by default."""
    import torch

    images = torch.empty((len(samples), SIDE, SIDE, 3), dtype=torch.uint8)
    if torch.utils.data.get_worker_info():
        images.set_(torch.UntypedStorage._new_shared(images.numel()), 0, images.shape)
    np.stack([sample["image"] for sample in samples], out=images.numpy())
    return {"image": images, "cls": np.array([sample["cls"] for sample in samples])}


class LooseFiles:
    def __init__(self, folder):
        self.paths = list(map(Path, workloads.files(folder / "loose", "jpg")))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return decode_and_augment({"jpg": path.read_bytes(), "cls": path.stem})


def loose_files(folder, workers):
    data = LooseFiles(folder)
    loader = data_loader(data, workers, batch_size=BATCH, shuffle=True, collate_fn=collate)
    while True:
        yield loader


def web_dataset(folder, workers):
    import webdataset

    paths = workloads.files(folder, "tar")
    data = webdataset.WebDataset(paths, shardshuffle=len(paths)).shuffle(BUFFER_SIZE)
    data = data.map(decode_and_augment)
    loader = data_loader(data, workers, batch_size=BATCH, collate_fn=collate)
    while True:
        yield loader


def tf_data(folder, decodes):
    import tensorflow as tf

    features = {
        "jpg": tf.io.FixedLenFeature([], tf.string),
        "cls": tf.io.FixedLenFeature([], tf.int64),
    }

    def load(record):
        sample = tf.io.parse_single_example(record, features)
        if decodes == "crop":
            room = tf.io.extract_jpeg_shape(sample["jpg"])[:2] - SIDE + 1
            corner = tf.random.uniform([2], maxval=2**30, dtype=tf.int32) % room
            window = tf.concat([corner, [SIDE, SIDE]], 0)
            crop = tf.io.decode_and_crop_jpeg(sample["jpg"], window, channels=3)
        else:
            crop = tf.image.random_crop(tf.io.decode_jpeg(sample["jpg"], 3), [SIDE, SIDE, 3])
        crop = tf.ensure_shape(crop, [SIDE, SIDE, 3])
        return {"image": tf.image.random_flip_left_right(crop), "cls": sample["cls"]}

    records = tf_records(folder, buffer_size=BUFFER_SIZE, shards="interleaved")
    samples = records.map(load, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
    batches = samples.batch(BATCH).prefetch(tf.data.AUTOTUNE)
    while True:
        yield batches
