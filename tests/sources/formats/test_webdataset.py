import gzip
import io
import json
import pickle
import tarfile
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import samerun as sr
from samerun._sources.files.format import BadRecordError
from samerun._sources.files.options import Options
from samerun._sources.formats.images.pixels import ImageDecoder
from samerun._sources.formats.webdataset import members

from reading import fuzz, mutations, plain, reference_module, rows, sample_files, whole_batch

DIALECTS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


def member(name, data=b"", dialect=tarfile.PAX_FORMAT, **fields):
    info = tarfile.TarInfo(name)
    for field, value in {"size": len(data), **fields}.items():
        setattr(info, field, value)
    return info.tobuf(dialect) + data + bytes(-len(data) % 512)


def archive(*entries):
    parts = [entry if isinstance(entry, bytes) else member(*entry) for entry in entries]
    return b"".join(parts) + bytes(1024)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "a.tar").write_bytes(content)
        return sr.read(tmp_path / "a.tar", **options)

    return read


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def png(array):
    Image.fromarray(array).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def packed(value):
    return (value.shape, value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else value


def packed_rows(data):
    [samples] = sr.Loader(data, global_batch_size=len(data), collate=list)
    return [{name: packed(value) for name, value in sample.items()} for sample in samples]


def reference_value(column, data):
    if column in ("jpg", "png"):
        return packed(np.asarray(Image.open(io.BytesIO(data)).convert("RGB")))
    decoders = {"cls": int, "txt.gz": lambda data: gzip.decompress(data).decode()}
    return decoders.get(column, bytes)(data)


@sample_files("webdataset")
def test_sample_files_match_tarfile(path, expected):
    samples = {}
    with tarfile.open(path) as file:
        for info in file:
            key, _, column = info.name.partition(".")
            sample = samples.setdefault(key, {"__key__": key})
            sample[column] = reference_value(column, file.extractfile(info).read())
    data = sr.read(path)
    assert len(data) == expected["rows"]
    assert list(data[0]) == list(whole_batch(data)) == ["__key__", *expected["columns"]]
    assert packed_rows(data) == list(samples.values())


@pytest.mark.engines
@pytest.mark.filterwarnings("ignore")
@sample_files("webdataset")
def test_sample_files_match_the_webdataset_library(path, expected):
    samples = reference_module("webdataset").WebDataset(str(path), shardshuffle=False)
    assert packed_rows(sr.read(path)) == [
        {"__key__": sample["__key__"]}
        | {column: reference_value(column, sample[column]) for column in expected["columns"]}
        for sample in samples
    ]


@pytest.mark.engines
@pytest.mark.filterwarnings("ignore")
def test_what_the_webdataset_library_writes_comes_back(tmp_path):
    image = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    values = {"png": image, "txt": "é", "json": {"a": [1.5, None]}, "npy": image / 7}
    samples = [{"__key__": f"{'long' * 40}/{n}", "cls": n, **values} for n in range(5)]
    with reference_module("webdataset").TarWriter(str(tmp_path / "a.tar.gz")) as writer:
        for sample in samples:
            writer.write(sample)
    assert rows(sr.read(tmp_path)) == plain(samples)


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(
    st.sampled_from(DIALECTS),
    st.lists(
        st.tuples(
            st.lists(st.text("ab. é=\n", min_size=1, max_size=12), min_size=1, max_size=4),
            st.sampled_from(["", "d" * 95 + "/"]),
            st.sampled_from([0, 1, 511, 512, 513]),
            st.sampled_from([0, 1.5]),
        )
    ),
)
def test_members_are_those_of_tarfile(dialect, entries):
    content = archive(
        *(
            member(folder + "/".join(parts), b"x" * size, dialect, mtime=mtime)
            for parts, folder, size, mtime in entries
        )
    )
    *found, end = members.find_members(lambda a, b: content[a:b], len(content))
    with tarfile.open(fileobj=io.BytesIO(content)) as file:
        assert found == [
            (
                "file",
                info.name.encode(),
                info.offset,
                info.offset_data,
                info.offset_data + info.size,
            )
            for info in file
        ]
    assert end[0] == "end"


@pytest.mark.parametrize("dialect", DIALECTS[1:])
def test_a_member_past_8_gib_and_a_name_past_255_bytes(dialect):
    name, size = "n" * 300 + ".bin", 9 << 30
    head = member(name, dialect=dialect, size=size)
    found = members.find_members(lambda a, b: head[a:b].ljust(b - a, b"\0"), len(head) + size)
    assert list(found) == [("file", name.encode(), 0, len(head), len(head) + size)]


def test_members_decode_by_their_last_extension(read):
    grey, array = np.arange(6, dtype=np.uint8).reshape(2, 3), np.eye(2, 3, dtype="f4").T
    stored = {
        "seg.PNG": png(grey),
        "cls": b" -3\n",
        "index": b"%d" % (2**63 - 1),
        "id": b"007",
        "txt": "\ufeffé\r\n".encode(),
        "json": json.dumps({"n": 2**70, "x": float("nan"), "s": "[" * 200}).encode(),
        "npy": npy(array),
        "npy.gz": gzip.compress(npy(array)),
        "bin.gz": gzip.compress(b"a" * (3 << 20)) + gzip.compress(b"b"),
        "pyd": pickle.dumps(print),
        "pth": b"",
    }
    data = read(archive(*((f"v1.0/a.{column}", value) for column, value in stored.items())))
    assert plain(data[0]) == {
        "__key__": "v1.0/a",
        "seg.png": np.stack([grey] * 3, axis=-1).tolist(),
        "cls": -3,
        "index": 2**63 - 1,
        "id": "007",
        "txt": "é\r\n",
        "json": {"n": 2**70, "x": "NaN", "s": "[" * 200},
        "npy": array.tolist(),
        "npy.gz": array.tolist(),
        "bin.gz": b"a" * (3 << 20) + b"b",
        "pyd": stored["pyd"],
        "pth": b"",
    }
    batch = whole_batch(data)
    assert [name for name, column in batch.items() if type(column) is not list] == ["cls", "index"]
    assert batch["npy"][0].flags.writeable
    assert read(archive(("a.jpg", b"as it is")), images="bytes")[0]["jpg"] == b"as it is"


def test_text_that_is_not_utf8(read):
    content = archive(("a.txt", "café".encode("cp1252")))
    with pytest.warns(UserWarning, match="cp1252.*encoding="):
        assert read(content)[0]["txt"] == "café"
    assert read(content, encoding="cp1251")[0]["txt"] == "cafй"


def test_what_is_not_data_is_passed_over(read):
    content = archive(
        member("./", type=tarfile.DIRTYPE),
        member("./a.d", type=tarfile.DIRTYPE),
        tarfile.TarInfo.create_pax_global_header({"comment": "made by git"}),
        *(("./d/._a.txt", b"\xff"), ("./d/a.txt", b"A"), ("./d/._a.cls", b"\xff")),
        *(("./LICENSE", b""), ("./d/a.cls", b"1"), ("./.DS_Store", b""), ("__meta__/m.json", b"")),
    )
    assert rows(read(content)) == [{"__key__": "d/a", "txt": "A", "cls": 1}]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_links_are_not_followed(read, kind):
    with pytest.warns(UserWarning, match="a.tar has links"):
        data = read(archive(("a.txt", b"A"), member("b.txt", type=kind, linkname="a.txt")))
    assert rows(data) == [{"__key__": "a", "txt": "A"}]


def test_members_that_lie_apart_get_a_warning(read):
    with pytest.warns(UserWarning, match="--sort=name"):
        data = read(archive(("a.txt", b"A"), ("b.txt", b"B"), ("a.cls", b"0"), ("b.cls", b"1")))
    assert len(data) == 4


def test_joined_archives_keep_all_their_rows(read):
    one = archive(("0.cls", b"1"))
    assert whole_batch(read(one + bytes(20480) + one + one))["cls"].tolist() == [1, 1, 1]


def test_gaps_are_the_same_in_every_batch_and_across_shards(tmp_path):
    (tmp_path / "0.tar").write_bytes(archive(("a.cls", b"1"), ("a.txt", b"A"), ("b.cls", b"2")))
    (tmp_path / "1.tar").write_bytes(archive())
    (tmp_path / "2.tar").write_bytes(gzip.compress(archive(("c.txt", b"C"))))
    pattern = f"{tmp_path}/{{0..2}}.tar"
    assert list(sr.Loader(sr.read(pattern), global_batch_size=2)) == [
        {"__key__": ["a", "b"], "cls": [1, 2], "txt": ["A", None]},
        {"__key__": ["c"], "cls": [None], "txt": ["C"]},
    ]
    assert whole_batch(sr.read(pattern, fill={"cls": -1}))["cls"].tolist() == [1, 2, -1]


def test_only_the_columns_asked_for_are_decoded(read):
    data = read(archive(("a.jpg", b"damaged"), ("a.cls", b"1")), columns=["cls"])
    assert rows(data) == [{"cls": 1}]


def test_an_archive_is_known_by_its_content(tmp_path):
    (tmp_path / "shard").write_bytes(archive(("GIF89a.cls", b"1")))
    assert rows(sr.read(tmp_path)) == [{"__key__": "GIF89a", "cls": 1}]


BAD_ROWS = {
    "64-bit integer": member("b.cls", b"%d" % 2**63),
    "not a 64-bit": member("b.cls", b"1_0"),
    "not valid JSON": member("b.json", b"{"),
    "nested past the limit": member("b.json", b"[" * 101 + b"]" * 101),
    "limit of 8,388,608 values": member("b.json.gz", gzip.compress(b"[%b0]" % (b"0," * 2**23), 1)),
    "pickled objects": member("b.npy", npy(np.array([print]))),
    "does not fit its shape": member("b.npy", npy(np.arange(9))[:-1]),
    "not valid gzip": member("b.txt.gz", gzip.compress(b"text")[:-3]),
    "image is empty": member("b.jpg"),
    "twice": member("b.txt") + member("b.TXT"),
    "is sparse": member("b.txt", dialect=tarfile.GNU_FORMAT, type=tarfile.GNUTYPE_SPARSE),
    "not stored whole": member("GNUSparseFile.0/x", pax_headers={"GNU.sparse.name": "b.txt"}),
}


@pytest.mark.parametrize("cause", BAD_ROWS)
def test_a_bad_row_fails_alone_and_by_name(read, cause):
    data = read(archive(("a.cls", b"1"), BAD_ROWS[cause], ("c.cls", b"3")))
    with pytest.raises(sr.SampleError, match=rf"row 1 .*a\.tar: .*{cause}") as caught:
        whole_batch(data)
    assert caught.value.ids == (1,)
    assert [data[0]["cls"], data[2]["cls"]] == [1, 3]


def test_a_member_that_expands_too_far_takes_no_memory():
    bomb = gzip.compress(bytes(1 << 20)) * 1000
    tracemalloc.start()
    try:
        with pytest.raises(BadRecordError, match="check_limits=False"):
            members.gunzip(bomb, 32 << 20)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_no_cut_or_wiped_header_loses_rows_silently(read):
    content = archive(("a.txt", b"A" * 600), member("b.txt", b"B", mtime=1.5), ("c.txt", b""))
    for size in range(256, len(content) - 512, 256):
        with pytest.raises(ValueError, match=r"a\.tar cannot be counted"):
            read(content[:size])
    for at in 0, 1536, 2560:
        with pytest.raises(ValueError, match=f"no valid tar header at byte {at:,}"):
            read(content[:at] + bytes(512) + content[at + 512 :])


FUZZED = {"json": b'{"a": [1]}', "npy": npy(np.eye(2)), "txt.gz": gzip.compress(b"A", mtime=0)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dialect", DIALECTS[1:])
def test_fuzz(tmp_path, dialect):
    entries = [(f"{key}.{c}", v, dialect) for key in ("a", "b" * 120) for c, v in FUZZED.items()]
    assert fuzz(archive(*entries), tmp_path / "a.tar", count=50) == {"read", "refused"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("column", FUZZED)
def test_fuzz_members(column):
    decode, refused = members.decoder_of(column, Options(), ImageDecoder(Options())), 0
    for damaged in mutations(FUZZED[column], 500):
        try:
            decode(memoryview(damaged))
        except BadRecordError:
            refused += 1
    assert refused
