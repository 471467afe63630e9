"""What the tests of `save` share."""

import datetime
import decimal

import numpy as np
import pytest

FORMATS = ("parquet", "arrow", "tfrecord", "webdataset")
every_format = pytest.mark.parametrize("format", FORMATS)


def varied(i):
    """Return a sample of all kinds of columns. The golden shards hold these: never change it."""
    return {
        "id": i - 3,
        "Score": i / 3,
        "half": i / 2,
        "small": np.float32(i / 7),
        "even": i % 2 == 0,
        "big": np.uint64(2**64 - 1 - i),
        "text": "\ufeffé\0" * (i % 3),
        "raw": bytes(range(i % 5)),
        "gap": None if i % 3 else i,
        "nothing": None,
        "words": None if i == 4 else ["a", ""][: i % 3],
        "nested": [[i] * (i % 2), [], [1, 2]][: i % 4],
        "tokens": np.arange(4, dtype=np.uint16) + i,
        "grid": np.arange(6, dtype=np.float64).reshape(2, 3) / (i + 1),
        "image": np.full((1 + i % 2, 2 + i % 3, 3), i, np.uint8),
        "meta": {"a": i, "b": None if i % 2 else {"c": "x", "d": [0.1] * (i % 3)}},
        "spans": [{"at": j, "tag": str(j)} for j in range(i % 3)],
        "when": datetime.datetime(2020, 1, 1, i % 24, 0, 0, i, datetime.UTC),
        "day": datetime.date(1960, 1, 1 + i % 28),
        "price": decimal.Decimal(i) / 4,
    }


def shards(folder):
    return sorted(folder.glob("part-*"))


def contents(folder):
    return {path.name: path.read_bytes() for path in shards(folder)}
