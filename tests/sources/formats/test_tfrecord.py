import gzip
import itertools
import pickle
import random
import struct
import subprocess
import sys
import tracemalloc
import zlib

import numpy as np
import pyarrow as pa
import pytest
from crc32c import crc32c
from hypothesis import given, settings
from hypothesis import strategies as st

import samerun as sr
from samerun._sources.files import format as file_format
from samerun._sources.files.format import BadRecordError
from samerun._sources.formats.tfrecord import examples, framing, wire
from samerun._sources.formats.tfrecord import format as tfrecord
from samerun._storage.limits import Limits

from reading import fuzz, mutations, plain, reference_module, rows, sample_files, whole_batch

# A writer of the tests' own, which can also write what protobuf's never would.


def varint(number):
    number, out = number % 2**64, b""
    while number > 127:
        number, out = number >> 7, out + bytes([number & 127 | 128])
    return out + bytes([number])


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def feature(values, *, packed=True):
    """None has no kind; "bytes", "float" and "int" are empty lists."""
    if values is None or isinstance(values, str):
        return field(["bytes", "float", "int"].index(values) + 1, b"") if values else b""
    if isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    is_float = isinstance(values[0], float)
    parts = [struct.pack("<f", v) if is_float else varint(v) for v in values]
    unpacked = b"".join((b"\x0d" if is_float else b"\x08") + part for part in parts)
    return field(2 if is_float else 3, field(1, b"".join(parts)) if packed else unpacked)


def example(features=(), lists=(), *, packed=True, key_first=True):
    def entry(name, value):
        return field(1, b"".join([field(1, name.encode()), field(2, value)][:: key_first or -1]))

    def steps(values):
        return b"".join(field(1, feature(step, packed=packed)) for step in values)

    context = b"".join(entry(k, feature(v, packed=packed)) for k, v in dict(features).items())
    sequences = b"".join(entry(k, steps(v)) for k, v in dict(lists).items())
    return field(1, context) + (field(2, sequences) if lists else b"")


def masked(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + masked(struct.pack("<Q", length))


def frame(record):
    return header(len(record)) + record + masked(record)


def write(path, records):
    path.write_bytes(b"".join(frame(example(r) if isinstance(r, dict) else r) for r in records))
    return path


def flipped(data, *places):
    data = bytearray(data)
    for place in places:
        data[place] ^= 0x40
    return bytes(data)


def outcomes(data):
    """Return each sample, or its error's message."""
    found = []
    for row in range(len(data)):
        try:
            found.append(plain(data[row]))
        except sr.SampleError as error:
            found.append(str(error))
    return found


def expected_rows(records):
    """Apply the documented rules to pairs of features and feature lists."""

    def has_lists(column):
        return any(isinstance(values, list) and len(values) > 1 for values in column)

    def typed(values, is_list):
        values = [] if isinstance(values, str) else values
        return values if is_list else (values or [None])[0]

    found = [{} for _ in records]
    for name in sorted({name for record in records for part in record for name in part}):
        is_list = has_lists(features.get(name) for features, _ in records)
        are_lists = has_lists(step for _, lists in records for step in lists.get(name, []))
        for row, (features, lists) in zip(found, records, strict=True):
            if name in lists:
                row[name] = [typed(step, are_lists) for step in lists[name]]
            else:
                row[name] = typed(features.get(name), is_list)
    return plain(found)


def parsed(records, **limits):
    """Return what the parser finds in each record, without giving columns a type."""
    frames = list(map(frame, records))
    offsets = np.cumsum([0, *map(len, frames)])
    data = np.frombuffer(b"".join(frames), np.uint8)
    result = examples.read_examples(data, offsets, Limits(**limits))
    found = [({}, {}) for _ in records]
    for part, by_name in enumerate([result.features, result.feature_lists]):
        for name, (where, features, which, steps) in by_name.items():
            values = (
                features.values(np.array([i])).to_pylist()
                if features.counts[i]
                else ([] if features.kinds[i] else None)
                for i in which
            )
            for i, row in enumerate(where):
                found[row][part][name] = (
                    list(itertools.islice(values, steps[i])) if part else next(values)
                )
    return ["bad" if row in result.bad else plain(both) for row, both in enumerate(found)]


def through_protobuf(record):
    try:
        return from_message(
            examples.message_class("Record").FromString(examples.canonical_record(record))
        )
    except BadRecordError:
        return "bad"


def from_message(message):
    def values(feature):
        kind = feature.WhichOneof("kind")
        found = kind and list(getattr(feature, kind).value)
        return np.array(found, np.uint32).view(np.float32) if kind == "floats" else found

    context = {entry.key.decode(): values(entry.value) for entry in message.context.entry}
    lists = {e.key.decode(): list(map(values, e.value.step)) for e in message.lists.entry}
    return plain([context, lists])


@pytest.fixture(params=["decoded", "in place"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(tfrecord, "LARGE_RECORD_BYTES", 2**40 * (request.param == "decoded"))


@sample_files("tfrecord")
def test_sample_files_have_their_rows_and_columns(path, expected):
    data = sr.read(path)
    batch = whole_batch(data)
    assert list(data[0]) == list(batch) == expected["columns"]
    assert {len(data), *map(len, batch.values())} == {expected["rows"]}


@pytest.mark.parametrize("files", [1, 3])
def test_types_come_from_every_record_of_every_file(tmp_path, either_way, files):
    columns = {
        "absent_fixed": [[1, 2], [3, 4], ...],
        "empty": ["int", None, "float"],
        "empty_fixed": ["int", [1, 2], [3, 4]],
        "fixed": [[0.5, 1.5]] * 3,
        "float_gap": ["bytes", [0.5], None],
        "int": [[-1], [2**63 - 1], [-(2**63)]],
        "int_gap": [[1], [2], "int"],
        "late": [..., ..., [b""]],
        "late_list": [[1], None, [2, 3]],
        "pair": [[b"a", b"\xff"]] * 3,
        "ragged": [[1.0, 2.0], [1.0, 2.0], [1.0, 2.0, 3.0]],
    }
    records = [{k: v[i] for k, v in columns.items() if v[i] is not ...} for i in range(3)]
    for number in range(files):
        write(tmp_path / f"{number}.tfrecord", records[number::files])
    data = sr.read(tmp_path)
    assert rows(data) == expected_rows([(record, {}) for record in records])
    for batch in sr.Loader(data, global_batch_size=1):
        assert list(batch) == list(columns)
        arrays = {k: (v.dtype.name, v.shape) for k, v in batch.items() if isinstance(v, np.ndarray)}
        assert arrays == {
            "fixed": ("float32", (1, 2)),
            "float_gap": ("float32", (1,)),
            "int": ("int64", (1,)),
        }
    filled = whole_batch(sr.read(tmp_path, fill={"absent_fixed": [0, 0], "int_gap": -1}))
    assert filled["absent_fixed"].tolist() == [[1, 2], [3, 4], [0, 0]]
    assert filled["int_gap"].tolist() == [1, 2, -1]


@pytest.mark.parametrize("files", [1, 4])
def test_a_name_in_both_parts_keeps_both(tmp_path, either_way, files):
    records = [
        example({"x": [1]}, {"x": [[b"a"], [b"b"]]}),
        example({"x": [2]}),
        example({}, {"x": [[b"c"]]}),
        example(),
    ]
    for number in range(files):
        write(tmp_path / f"{number}.tfrecord", records[number::files])
    assert whole_batch(sr.read(tmp_path))["x"] == [
        {"context": 1, "feature_list": [b"a", b"b"]},
        {"context": 2, "feature_list": None},
        {"context": None, "feature_list": [b"c"]},
        None,
    ]


@pytest.mark.parametrize("files", [1, 2])
def test_a_feature_of_two_kinds_is_refused_unless_left_out(tmp_path, files):
    records = [{"x": [1], "y": [1]}, {"x": [0.5], "y": [2]}]
    for number in range(files):
        write(tmp_path / f"{number}.tfrecord", records[number::files])
    with pytest.raises(ValueError, match=r"'x'.*(row 0 and floats in row 1|is int64).*columns="):
        sr.read(tmp_path)
    assert rows(sr.read(tmp_path, columns=["y"])) == [{"y": 1}, {"y": 2}]
    with pytest.raises(ValueError, match="Choose from 'x', 'y'"):
        sr.read(tmp_path, columns=["z"])


def random_records(rng, count):
    makers = [
        lambda: rng.randbytes(rng.choice([0, 1, 5, 200])),
        lambda: struct.unpack("<f", rng.randbytes(4))[0],
        lambda: rng.getrandbits(rng.randint(1, 63)) * rng.choice([1, 1, -1]),
    ]

    def column():
        make = rng.choice(makers)
        sizes = rng.choice([[1], [0, 1], [3], [0, 1, 2, 40], [1] * 50 + [2]])
        empties = [None, "bytes", "float", "int"]
        return lambda: [make() for _ in range(rng.choice(sizes))] or rng.choice(empties)

    features = {name: column() for name in rng.sample(["a", "é/b", "", "n" * 130], 3)}
    lists = {name: column() for name in rng.sample(["s", "t"], rng.randint(0, 2))}
    absent = rng.choice([0, 0.2])

    def some(columns):
        names = rng.sample(list(columns), len(columns))
        return [(name, columns[name]) for name in names if rng.random() >= absent]

    return [
        (
            {name: make() for name, make in some(features)},
            {name: [make() for _ in range(rng.randint(0, 3))] for name, make in some(lists)},
        )
        for _ in range(count)
    ]


@pytest.mark.parametrize("seed", range(8))
def test_any_records_come_back_however_they_are_cut(tmp_path, monkeypatch, either_way, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(framing, "RUN_BYTES", rng.choice([1000, 20_000, 1 << 20]))
    monkeypatch.setattr(file_format, "BLOCK_BYTES", 30_000)
    records, odd = random_records(rng, 120), rng.choice([0, 0.1])
    written = [
        example(*r, packed=rng.random() >= odd, key_first=rng.random() >= odd) for r in records
    ]
    for number, (start, stop) in enumerate([(0, 1), (1, 1), (1, 100), (100, 120)]):
        write(tmp_path / f"{number}.tfrecord", written[start:stop])
    expected = expected_rows(records)
    loader = sr.Loader(sr.read(tmp_path), global_batch_size=70, shuffle=True, collate=list)
    for step in loader.steps():
        assert plain(step.batch) == [expected[i] for i in step.ids]


_FEATURES = st.one_of(
    st.sampled_from([None, "bytes", "float", "int"]),
    st.lists(st.binary(max_size=150), min_size=1, max_size=3),
    st.lists(st.floats(width=32), min_size=1, max_size=3),
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=3),
)
_RECORDS = st.builds(
    example,
    st.dictionaries(st.text(max_size=2), _FEATURES, max_size=3),
    st.dictionaries(st.text(max_size=2), st.lists(_FEATURES, max_size=3), max_size=2),
)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(_RECORDS, min_size=1, max_size=4), st.sampled_from([1, 100]))
def test_usual_records_need_no_protobuf_and_agree_with_it(records, few):
    records.append(b"".join(records))  # Joined messages merge, and a later name wins.
    expected = [
        from_message(examples.message_class("Record").FromString(record)) for record in records
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "_FEW", few)
        patch.delattr(examples, "canonical_record")
        assert parsed(records) == expected


@pytest.mark.parametrize(("few", "numbers"), [(1, [1, -300]), (10**6, [1, -300]), (48, [300])])
def test_damaged_messages_get_protobufs_verdict(monkeypatch, few, numbers):
    monkeypatch.setattr(wire, "_FEW", few)
    original = example({"i": numbers, "f": [0.5], "b": [b"x", b""]}, {"s": [[7], None, "int"]})
    records = list(mutations(original, 1000))
    for at, byte in itertools.product(range(len(original)), b"\0\1\x08\x0a\x12\x1a\x80\xff"):
        records.append(original[:at] + bytes([byte]) + original[at + 1 :])
    expected = list(map(through_protobuf, records))
    assert 100 < expected.count("bad") < len(records) - 100
    assert parsed(records) == expected


def test_fields_added_beside_the_features_are_passed_over(tmp_path):
    path = write(tmp_path / "a.tfrecord", [example({"x": [1]}) + field(9, b"new")])
    assert rows(sr.read(path)) == [{"x": 1}]


@pytest.mark.parametrize(
    "compress",
    [gzip.compress, zlib.compress, lambda data: pa.compress(data, "zstd", asbytes=True), bytes],
)
@pytest.mark.parametrize("name", ["a.tfrecord", "part-00000"])
def test_compression_and_format_are_known_by_content(tmp_path, compress, name):
    path = write(tmp_path / name, [{"x": [i]} for i in range(5)])
    path.write_bytes(compress(path.read_bytes()))
    assert rows(sr.read(path)) == [{"x": i} for i in range(5)]


@pytest.mark.parametrize("start", [b"\x1f\x8b\x08", b"\x78\x9c\x00"])
def test_a_length_that_looks_like_a_codec_is_a_length(tmp_path, start):
    length = int.from_bytes(start, "little")
    value = bytes(2 * length - len(example({"x": [bytes(length)]})))
    path = write(tmp_path / "a.tfrecord", [{"x": [value]}])
    assert path.read_bytes().startswith(start)
    assert sr.read(path)[0] == {"x": value}


def test_large_records_are_read_in_place(tmp_path, cache_folder):
    images = [bytes([i]) * 100_000 for i in range(4)]
    data = sr.read(write(tmp_path / "a.tfrecord", [{"image": [image]} for image in images]))
    assert whole_batch(pickle.loads(pickle.dumps(data))) == {"image": images}
    assert sum(path.stat().st_size for path in cache_folder.rglob("*") if path.is_file()) < 50_000


_LIST = frame(example({"x": [1.0, 2.0], "other": [1]}))
_NOT_EXAMPLES = {
    "text": b"some text",
    "event": b"\x09" + bytes(8) + field(3, b"brain.Event:2"),
    "list of examples": field(1, example({"x": [1]})),
    "name": field(1, field(1, field(1, b"\xff") + field(2, feature([1])))),
    "half a float": example({"x": [1.0]}).replace(b"\x0a\x04", b"\x0a\x02"),
    "long number": example({"x": [-1, 1]}).replace(b"\xff\x01\x01", b"\xff\xff\x01"),
}


@pytest.mark.parametrize(
    ("damaged", "reason"),
    [
        pytest.param(flipped(_LIST, 24), "its data does not match its checksum", id="data"),
        pytest.param(flipped(_LIST, -1), "its data does not match its checksum", id="footer"),
        pytest.param(flipped(_LIST, 0), "its length does not match", id="length"),
        pytest.param(flipped(_LIST, 7), "its length does not match", id="huge length"),
        pytest.param(flipped(_LIST, 9), "its length does not match", id="length's checksum"),
        *(pytest.param(frame(v), "it is not an Example", id=k) for k, v in _NOT_EXAMPLES.items()),
    ],
)
def test_a_bad_record_keeps_its_row_and_shapes_no_type(tmp_path, either_way, damaged, reason):
    frames = [frame(example({"x": [i]})) for i in range(4)]
    path = tmp_path / "a.tfrecord"
    path.write_bytes(b"".join([*frames[:2], damaged, frames[3]]))
    data = sr.read(path)
    found = outcomes(data)
    assert f"row 2 (counting from 0) of {path}: {reason}" in found.pop(2)
    assert found == [{"x": 0}, {"x": 1}, {"x": 3}]
    assert whole_batch(data.select([0, 3]))["x"].dtype == np.int64


def test_skipping_leaves_out_only_the_bad_rows(tmp_path, either_way):
    frames = [frame(example({"x": [i]})) for i in range(300)]
    frames[5] = flipped(frames[5], 20)
    path = tmp_path / "a.tfrecord"
    path.write_bytes(b"".join(frames)[:-1])
    loader = sr.Loader(sr.read(path), global_batch_size=10, on_error="skip")
    kept = [x for batch in loader for x in batch["x"].tolist()]
    assert kept == [i for i in range(299) if i != 5]


def test_one_checksum_call_notices_any_changed_byte():
    frames = [frame(example({"x": [1000 * i]})) for i in range(3)] + [frame(b"")]
    data, offsets = b"".join(frames), np.cumsum([0, *map(len, frames)])
    assert framing.all_data_matches(np.frombuffer(data, np.uint8), offsets)
    for place in range(len(data)):
        bad = framing.find_damage(np.frombuffer(flipped(data, place), np.uint8), offsets)
        assert list(bad) == [offsets.searchsorted(place, "right") - 1]


@pytest.mark.parametrize("kept", [1, 11, 12, 15, 20, len(_LIST) - 1])
def test_a_cut_off_tail_is_one_bad_row(tmp_path, either_way, kept):
    path = tmp_path / "a.tfrecord"
    path.write_bytes(frame(example({"x": [1]})) + _LIST[:kept])
    first, last = outcomes(sr.read(path))
    assert first == {"x": 1}
    assert f"row 1 (counting from 0) of {path}: the file ends inside it" in last


@pytest.mark.parametrize(
    "damaged",
    [flipped(_LIST, 0, 9), flipped(_LIST, 0, 20), bytes(40), header(2**63), header(2**30)],
)
def test_a_file_whose_rows_are_uncertain_is_refused_in_little_memory(tmp_path, damaged):
    path = tmp_path / "a.tfrecord"
    path.write_bytes(_LIST * 2 + damaged + _LIST)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"ow 2 \(counting from 0\) of .*a.tfrecord.*counted"):
            sr.read(path)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_record_past_the_limit_is_a_bad_row_that_is_not_read(tmp_path, either_way):
    path = tmp_path / "a.tfrecord"
    with path.open("wb") as file:
        file.write(header(1 << 30))
        file.seek((1 << 30) + 16)
        file.write(frame(example({"x": [1]})))
    first, last = outcomes(sr.read(path))
    assert "check_limits=False" in first
    assert last == {"x": 1}


@pytest.mark.parametrize("features", [1, 50])
def test_a_record_of_too_many_strings_is_bad_whatever_its_neighbours(features):
    full, over = ({f"n{i}": [b""] * (100 // features + n) for i in range(features)} for n in (0, 1))
    records = [example(full), example(over), example(full)]
    assert parsed(records, record_bytes=6400) == [[full, {}], "bad", [full, {}]]


def test_a_table_of_mostly_nulls_is_limited(tmp_path):
    path = write(tmp_path / "a.tfrecord", [{f"n{i}": [1] for i in range(1000)}] + [b""] * 70_000)
    with pytest.raises(ValueError, match=r"a.tfrecord .* expands .*check_limits=False"):
        sr.read(path)
    assert sr.read(path, columns=["n7"])[0] == {"n7": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n1,2\n3,4\n5,6\n", "is not a TFRecord file"),
        (flipped(_LIST, 24), "fails as its data does not match"),
        (frame(b""), "They are empty"),
        (gzip.compress(_LIST * 9)[:-12], "cut-off"),
    ],
    ids=["csv", "damaged", "empty", "gzip"],
)
def test_files_without_examples_are_refused(tmp_path, content, message):
    (tmp_path / "a.tfrecord").write_bytes(content)
    with pytest.raises(ValueError, match=f"a.tfrecord.*{message}"):
        sr.read(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
def test_records_that_are_not_examples_are_rows_of_bytes(tmp_path, pack):
    records = [b"", *_NOT_EXAMPLES.values(), random.Random(0).randbytes(70_000)]
    (tmp_path / "a.tfrecord").write_bytes(pack(b"".join(map(frame, records[:4]))))
    (tmp_path / "b.tfrecord").write_bytes(pack(b"".join(map(frame, records[4:]))))
    for options in {}, {"columns": ["record"]}:
        data = sr.read(tmp_path, **options)
        assert rows(data) == [{"record": record} for record in records]
        assert whole_batch(pickle.loads(pickle.dumps(data))) == {"record": records}


def test_a_damaged_record_of_bytes_is_a_bad_row(tmp_path):
    sound = frame(b"some text")
    (tmp_path / "a.tfrecord").write_bytes(sound + flipped(sound, 14) + sound + sound[:-1])
    data = sr.read(tmp_path)
    assert data[0] == data[2] == {"record": b"some text"}
    for row, reason in (1, "does not match its checksum"), (3, "ends inside it"):
        with pytest.raises(sr.SampleError, match=rf"row {row} .*a\.tfrecord.*{reason}"):
            data[row]


def test_damaged_files_never_give_other_values(tmp_path, either_way):
    records = [{"i": [i, -i], "b": [b"x" * i]} for i in range(4)]
    path = write(tmp_path / "a.tfrecord", records)
    clean = rows(sr.read(path))

    def check(data):
        assert all(isinstance(found, str) or found in clean for found in outcomes(data))

    assert "refused" in fuzz(path.read_bytes(), path, count=40, check=check)


def test_reading_loads_no_framework(tmp_path):
    path = write(tmp_path / "a.tfrecord", [example({"x": [1], "y": None}, packed=False), _LIST])
    script = (
        "import sys, samerun; print(samerun.read(sys.argv[1])[0], "
        "{'tensorflow', 'pandas', 'torch'} & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert output == "{'x': 1, 'y': None} set()\n"


# Against TensorFlow


def read_with_tensorflow(paths, compression):
    tf = reference_module("tensorflow")

    def values(feature):
        kind = feature.WhichOneof("kind")
        return kind and (list(getattr(feature, kind).value) or "empty")

    records = []
    [stored] = tf.data.TFRecordDataset(list(map(str, paths)), compression).batch(10_000)
    for record in stored.numpy():
        message = tf.train.SequenceExample.FromString(record)
        lists = message.feature_lists.feature_list.items()
        context = {name: values(feature) for name, feature in message.context.feature.items()}
        records.append((context, {name: list(map(values, each.feature)) for name, each in lists}))
    return expected_rows(records)


@pytest.mark.engines
@sample_files("tfrecord")
def test_sample_files_match_tensorflows_reader(path, expected):
    paths = sorted(path.iterdir()) if path.is_dir() else [path]
    compression = "GZIP" if expected.get("gzip", True) else ""
    assert rows(sr.read(path)) == read_with_tensorflow(paths, compression)


@pytest.mark.engines
@pytest.mark.parametrize(("seed", "compression"), list(enumerate(["", "GZIP", "ZLIB"] * 2)))
def test_what_tensorflow_writes_comes_back(tmp_path, either_way, seed, compression):
    tf = reference_module("tensorflow")
    records, path = random_records(random.Random(seed), 200), tmp_path / "a.tfrecord"

    def to_feature(values):
        if not isinstance(values, list):
            return {"int64_list": {}} if values else {}
        kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0])]
        return {kind: {"value": values}}

    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for features, lists in records:
            context = {
                "feature": {k: tf.train.Feature(**to_feature(v)) for k, v in features.items()}
            }
            steps = {k: tf.train.FeatureList(feature=map(to_feature, v)) for k, v in lists.items()}
            message = tf.train.Example(features=context)
            if lists:
                message = tf.train.SequenceExample(
                    context=context, feature_lists={"feature_list": steps}
                )
            writer.write(message.SerializeToString())
    assert (
        rows(sr.read(path)) == expected_rows(records) == read_with_tensorflow([path], compression)
    )


@pytest.mark.engines
def test_our_message_class_works_beside_tensorflows(tmp_path):
    reference_module("tensorflow")
    records = random_records(random.Random(0), 50)
    path = write(tmp_path / "a.tfrecord", [example(*record, packed=False) for record in records])
    assert rows(sr.read(path)) == read_with_tensorflow([path], "")
