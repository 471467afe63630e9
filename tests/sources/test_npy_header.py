import io
import warnings

import numpy as np
import pytest

from samerun._sources.npy_header import read_header


@pytest.mark.parametrize(
    ("version", "dtype"),
    [
        ((1, 0), [("é", "<i4"), ("1L, it's", ">f8", (2,))]),
        ((2, 0), np.dtype([("a", "i1"), ("b", "f8")], align=True)),
        ((3, 0), [("名😀", "<U2")]),
    ],
)
def test_every_version_gives_numpys_dtype_and_shape(version, dtype):
    array, stream = np.zeros((3, 2), dtype), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        np.lib.format.write_array(stream, array, version)
    header = read_header(io.BytesIO(stream.getvalue()).read, "a.npy")
    assert (header.dtype, header.shape, header.file_bytes) == (array.dtype, [3, 2], stream.tell())
