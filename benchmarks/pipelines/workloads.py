"""The files that the reading suites use. They are written once, and kept between runs.

`BENCH_DIR` says where (by default `build/bench`). `BENCH_SCALE` multiplies the number of rows: use
0.02 to see that a suite runs, and ignore its verdicts. Every row carries its own number, so that
what a contender delivered, and in what order, can be checked.
"""

import functools
import io
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from measure import new_process

SCALE = float(os.environ.get("BENCH_SCALE", "1"))
SCRATCH = Path(os.environ.get("BENCH_DIR") or Path(__file__).parents[2] / "build/bench").absolute()
SHARDS = 8


def scaled(count, *, at_least=512):
    return max(round(count * SCALE), at_least)


def scratch_folder():
    SCRATCH.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=SCRATCH)


def written(write, rows, shards=SHARDS):
    """Return the folder that `write(stem, ids)` has filled, with one call for each shard."""
    folder = SCRATCH / f"{write.__name__}-{rows}-in-{shards}"
    if not folder.exists():
        print(f"Writing {folder}", file=sys.stderr)
        with scratch_folder() as scratch, new_process() as process:
            process.submit(_write_shards, write, Path(scratch, "new"), rows, shards).result()
            shutil.move(Path(scratch, "new"), folder)
        os.sync()  # Or the kernel would write it out while the first contender runs.
    return folder


def _write_shards(write, folder, rows, shards):
    folder.mkdir()
    for number, ids in enumerate(np.array_split(np.arange(rows), shards)):
        write(folder / f"part-{number:05}", ids)


def files(folder, suffix):
    return sorted(map(str, folder.glob(f"*.{suffix}")))


def parquet(stem, ids):
    """16 numeric columns: the id, 3 of integers and 12 of floats."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    random, rows = np.random.default_rng(ids[0]), len(ids)
    columns = {"id": ids}
    columns |= {f"count{i}": random.integers(10 ** (2 * i + 1), size=rows) for i in range(3)}
    columns |= {f"x{i}": random.standard_normal(rows, np.float32) for i in range(12)}
    pq.write_table(pa.table(columns), f"{stem}.parquet", 65_536, compression="snappy")


def row_groups(stem, kind, size):
    """Four groups of `size` random bytes: 31 numbers a row, 1 kB of text, or 250 kB of binary."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    random, width = (
        np.random.default_rng(0),
        {"numbers": 248, "text": 1000, "binary": 250_000}[kind],
    )
    rows = max(size // width, 32)
    if kind == "numbers":
        columns = {f"x{i}": random.random(rows) for i in range(31)}
    else:
        low, high, type = (97, 123, pa.string()) if kind == "text" else (0, 256, pa.binary())
        parts = (
            np.arange(rows + 1, dtype="i4") * width,
            random.integers(low, high, rows * width, "u1"),
        )
        columns = {kind: pa.Array.from_buffers(type, rows, [None, *map(pa.py_buffer, parts)])}
    table = pa.table({"id": np.arange(rows), **columns})
    with pq.ParquetWriter(f"{stem}.parquet", table.schema) as writer:
        for _ in range(4):
            writer.write_table(table, rows)


def csv(stem, ids):
    lines = (f"{number},{number % 10},{number / 7:.4f},some text {number}\n" for number in ids)
    Path(f"{stem}.csv").write_text("id,label,x,text\n" + "".join(lines))


def tar(stem, ids):
    """A class and a short text for each row."""
    with tarfile.open(f"{stem}.tar", "w") as archive:
        for number in ids.tolist():
            _add_members(archive, number, cls=b"%d" % number, txt=b"some text %d" % number)


def _add_members(archive, number, **contents):
    for suffix, content in contents.items():
        member = tarfile.TarInfo(f"{number:07}.{suffix}")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))


def jsonl(stem, ids):
    """Lines of about 500 bytes: an id, a label, and text with a few escapes and accents."""
    import json

    random, words = np.random.default_rng(ids[0]), _words()
    with open(f"{stem}.jsonl", "w", encoding="utf-8") as file:
        for number in ids.tolist():
            ranks = len(words) ** random.random(random.integers(40, 105))  # Zipf's law
            text = " ".join([words[int(rank) - 1] for rank in ranks.tolist()])
            row = {"id": number, "label": int(random.integers(10)), "text": text}
            file.write(json.dumps(row, ensure_ascii=False) + "\n")


@functools.cache
def _words():
    random, letters = np.random.default_rng(0), list("etaoinshrdlucmfwypvbgk")
    words = ["".join(random.choice(letters, random.integers(2, 10))) for _ in range(5000)]
    words[30], words[60], words[120] = "end.\n", '"quoted"', "café"
    return words


def tfrecord(stem, ids):
    """Examples of 64 floats and a label, which is the row's number."""
    import tensorflow as tf

    features = np.random.default_rng(ids[0]).standard_normal((len(ids), 64), np.float32)
    with tf.io.TFRecordWriter(f"{stem}.tfrecord") as writer:
        for number, values in zip(ids.tolist(), features, strict=True):
            example = tf.train.Example()
            example.features.feature["x"].float_list.value.extend(values.tolist())
            example.features.feature["label"].int64_list.value.append(number)
            writer.write(example.SerializeToString(deterministic=True))


def jpeg(stem, ids):
    """The same images as a tar, as TFRecords and as loose files. The class is the row's number."""
    import tensorflow as tf

    (loose := stem.parent / "loose").mkdir(exist_ok=True)
    with (
        tarfile.open(f"{stem}.tar", "w") as archive,
        tf.io.TFRecordWriter(f"{stem}.tfrecord") as tfr,
    ):
        for number, image in zip(ids.tolist(), _photos(ids), strict=True):
            (loose / f"{number:07}.jpg").write_bytes(image)
            _add_members(archive, number, cls=b"%d" % number, jpg=image)
            example = tf.train.Example()
            example.features.feature["jpg"].bytes_list.value.append(image)
            example.features.feature["cls"].int64_list.value.append(number)
            tfr.write(example.SerializeToString())


def _photos(ids):
    """Yield JPEGs of about 320 x 256 and 30 kB, cut from one large scene."""
    from PIL import Image

    random = np.random.default_rng(ids[0])
    scene = Image.fromarray(_scene(random, 1024))
    for _ in ids:
        width, height = random.integers(288, 353), random.integers(240, 273)
        left, top = random.integers(1024 - width), random.integers(1024 - height)
        image = io.BytesIO()
        scene.crop((left, top, left + width, top + height)).save(image, "JPEG", quality=90)
        yield image.getvalue()


def _scene(random, side):
    """Return a photograph's statistics: a 1/f spectrum, smoother colour, and some sharp edges."""
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 1 / side

    def noise(slope):
        field = np.fft.irfft2(np.fft.rfft2(random.standard_normal((side, side))) / frequency**slope)
        return ((field - field.mean()) / field.std())[..., None]

    light = 128 + 32 * noise(1.35) + 25 * np.sign(noise(1.8))
    colour = noise(1.5) * [18, -6, -12] + noise(1.5) * [-6, 10, -16]
    return np.clip(light + colour, 0, 255).astype(np.uint8)
