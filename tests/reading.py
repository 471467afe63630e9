"""What the tests of every file format share."""

import importlib
import json
import math
import os
import random
from pathlib import Path

import numpy as np
import pytest

import samerun as sr

SAMPLE_FILES = Path(
    os.environ.get("SAMERUN_SAMPLE_FILES")
    or Path(__file__).resolve().parents[2] / "shared" / "data"
)


def sample_files(folder):
    """Parametrize over the third-party files in a folder: each path, and what it should hold."""
    listing = SAMPLE_FILES / "expected.json"
    if listing.exists():
        entries = json.loads(listing.read_text()).items()
        mine = [(name, facts) for name, facts in entries if name.startswith(f"{folder}/")]
        cases = [pytest.param(SAMPLE_FILES / name, facts, id=name) for name, facts in mine]
    else:
        reason = (
            "the sample files are not in the repository; SAMERUN_SAMPLE_FILES names their folder"
        )
        cases = [pytest.param(None, None, marks=pytest.mark.skip(reason=reason))]
    return pytest.mark.parametrize(("path", "expected"), cases)


def plain(value):
    """Return samples or batches as Python values that compare exactly, NaN included."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
        return plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


def rows(data):
    """Return every sample of a data set, in order."""
    samples = []
    for batch in sr.Loader(data, global_batch_size=500, collate=list):
        samples += batch
    return plain(samples)


def whole_batch(data):
    [batch] = sr.Loader(data, global_batch_size=len(data))
    return batch


def mutations(original, count, seed=0):
    """Yield damaged copies: bytes changed, inserted, removed, repeated or cut off."""
    rng = random.Random(seed)
    telling = [b"\0", b"\xff", b"\x80", b"\xff" * 8, b"\n", b'"', b",", b"[", b"{", b"\\", b"\x7f"]
    for _ in range(count):
        data = bytearray(original)
        for _ in range(rng.choice([1, 1, 2, 5])):
            at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 8, 64])
            new = rng.choice([rng.randbytes(size), rng.choice(telling)])
            match rng.randrange(7):
                case 0 | 1 | 2:
                    data[at : at + len(new)] = new
                case 3:
                    data[at:at] = new
                case 4:
                    del data[at : at + size]
                case 5:
                    data[at:at] = data[max(0, at - size) : at]
                case 6:
                    del data[at:]
        yield bytes(data)


def fuzz(original, path, *, count=150, check=lambda data: None, **options):
    """Read damaged copies of a file. Each must give rows, or one of our errors naming the file.

    SAMERUN_FUZZ multiplies the number of copies. `check` gets each data set that opens.
    """
    outcomes = set()
    for damaged in mutations(original, count * int(os.environ.get("SAMERUN_FUZZ", "1"))):
        path.write_bytes(damaged)
        try:
            data = sr.read(path, **options)
            check(data)
            whole_batch(data)
            rows(data)
        except (ValueError, sr.SampleError) as error:
            if str(path) not in str(error):
                raise
            outcomes.add("refused")
        else:
            outcomes.add("read")
    return outcomes


def reference_module(name):
    """Import another reader that only `make test-all` installs. Mark the test `engines`."""
    if os.environ.get("CI"):
        return importlib.import_module(name)
    return pytest.importorskip(name)
