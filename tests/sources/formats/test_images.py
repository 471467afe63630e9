import io
import os
import pickle
import shutil
import struct
import sys
import tracemalloc
import zlib
from dataclasses import dataclass
from typing import ClassVar

import cloudpickle
import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

import samerun as sr
from samerun._sources.files.format import ReadRequest
from samerun._sources.files.options import Options
from samerun._sources.formats.images import pixels
from samerun._sources.formats.images.format import Images
from samerun._sources.opening import open_files
from samerun._storage.cache.store import Cache
from samerun._storage.file import File

from reading import fuzz, sample_files, whole_batch


def picture(mode="RGB", size=(13, 9), seed=0):
    noise = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 4), dtype=np.uint8)
    image = Image.fromarray(noise)
    return image.convert(mode) if "A" in mode else image.convert("RGB").convert(mode)


def encoded(image, format, **options):
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian = endian
    tags.update({0x010F: "a maker of cameras", 0x0112: orientation, 0x0131: "a program"})
    return tags.tobytes()


def decode(data, **options):
    return pixels.ImageDecoder(Options.checked(**options)).decode(memoryview(data))


def assert_is_pillows(array, data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    image.info.pop("transparency", None)
    np.testing.assert_array_equal(array, np.asarray(image.convert("RGB")), strict=True)
    assert array.flags.writeable
    assert array.flags.c_contiguous


def folder(root, names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(picture(seed=seed), "PNG"))
    return root


def source_of(path, **options):
    return open_files(path, None, Options.checked(**options))


@sample_files("images")
def test_sample_files_match_pillow(path, expected):
    data = sr.read(path)
    batch = whole_batch(data)
    assert len(data) == expected["rows"]
    assert list(batch) == list(data[0]) == expected["columns"]
    files = sorted(path.glob("*/*")) if path.is_dir() else [path]
    for array, file in zip(batch["image"], files, strict=True):
        assert_is_pillows(array, file.read_bytes())
    if path.is_dir():
        counts = [count for _, count in sorted(expected["classes"].items())]
        assert batch["label"].tolist() == np.repeat(range(len(counts)), counts).tolist()


@pytest.mark.parametrize(
    ("format", "modes"),
    [
        ("JPEG", "RGB L CMYK"),
        ("PNG", "RGB RGBA L LA P 1"),
        ("GIF", "P L"),
        ("BMP", "RGB RGBA P 1"),
        ("TIFF", "RGB RGBA CMYK L LA P 1"),
        ("WEBP", "RGB RGBA"),
        ("PPM", "RGB L 1"),
    ],
)
def test_every_mode_has_pillows_bits(format, modes):
    for mode in modes.split():
        data = encoded(picture(mode), format)
        assert_is_pillows(decode(data), data)


def test_a_palette_with_transparency_gives_no_warning():
    data = encoded(picture("P"), "PNG", transparency=bytes(range(200)))
    assert_is_pillows(decode(data), data)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    size=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    mode=st.sampled_from(["RGB", "RGB", "L"]),
    subsampling=st.sampled_from([0, 1, 2]),
    progressive=st.booleans(),
    quality=st.integers(1, 100),
    restart_marker_blocks=st.sampled_from([0, 3]),
)
def test_simplejpeg_has_pillows_bits(size, mode, **options):
    data = encoded(picture(mode, size), "JPEG", **options)
    assert_is_pillows(pixels.by_simplejpeg(data, 10**6), data)


@pytest.mark.parametrize("subsampling", ["440", "411"])
def test_rare_jpegs_have_pillows_bits(subsampling):
    image = picture(size=(37, 21))
    data = simplejpeg.encode_jpeg(np.asarray(image), colorsubsampling=subsampling)
    padded = data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    for each in data, padded, data + b"trailer", encoded(image, "JPEG", keep_rgb=True):
        assert_is_pillows(decode(each), each)


@pytest.mark.parametrize("orientation", range(10))
def test_images_come_upright(orientation):
    xmp = b'<x tiff:Orientation="%d"/>' % orientation
    tags = exif(orientation)
    for data in [
        *(encoded(picture(), format, exif=tags) for format in ("JPEG", "PNG", "WEBP")),
        encoded(picture("CMYK"), "JPEG", exif=exif(orientation, ">")),
        encoded(picture(), "JPEG", xmp=xmp),
        encoded(picture(), "JPEG", xmp=xmp, exif=exif(3)),
        encoded(picture(), "TIFF", tiffinfo={0x0112: min(max(orientation, 1), 8)}),
    ]:
        assert_is_pillows(decode(data), data)


def test_damaged_exif_leaves_the_pixels_as_stored():
    data = encoded(picture(), "JPEG", exif=exif(6)[:20])
    assert_is_pillows(decode(data), encoded(picture(), "JPEG"))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_deep_grey_is_scaled(format):
    levels = np.arange(256, dtype=np.uint16).reshape(8, 32)
    array = decode(encoded(Image.fromarray(levels * 257), format))
    assert array.dtype == np.uint8
    assert array.tolist() == np.stack([levels] * 3, axis=-1).tolist()


def test_the_three_forms(tmp_path):
    data = encoded(picture("L"), "JPEG", exif=exif(6))
    (path := tmp_path / "a.JPG").write_bytes(data)
    assert whole_batch(sr.read(path, images="bytes")) == {"image": [data]}
    [image] = whole_batch(sr.read(path, images="pil"))["image"]
    assert (image.mode, dict(image.getexif())) == ("RGB", {})
    assert_is_pillows(np.array(image), data)
    assert_is_pillows(sr.read(path.rename(tmp_path / "unnamed"))[0]["image"], data)


def test_only_bytes_need_no_extra(tmp_path, monkeypatch):
    folder(tmp_path, ["a.png"])
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert sr.read(tmp_path, images="bytes")[0]["image"] == (tmp_path / "a.png").read_bytes()
    with pytest.raises(ImportError, match=r"samerun\[images\]"):
        sr.read(tmp_path)


def bad_images():
    large = picture(size=(64, 64))
    for format in "JPEG", "PNG", "GIF", "BMP", "WEBP", "PPM":
        data = encoded(large, format)
        yield pytest.param(data[: len(data) * 3 // 4], "damaged or cut off", id=format)
    for mode in "RGB", "CMYK":
        data = encoded(large.convert(mode), "JPEG")
        yield pytest.param(data[:-900] + data[-2:], "damaged or cut off", id=f"{mode} with a hole")
    png = bytearray(encoded(large, "PNG", compress_level=0))
    png[500] ^= 1
    yield pytest.param(bytes(png), "damaged or cut off", id="a flipped bit")
    yield pytest.param(b"", "empty", id="empty")
    yield pytest.param(encoded(large, "EPS"), "not a JPEG, PNG", id="EPS")
    yield pytest.param(encoded(picture("F"), "TIFF"), "no fixed white", id="floats")


@pytest.mark.parametrize(("data", "cause"), list(bad_images()))
def test_a_bad_image_fails_alone_and_by_name(tmp_path, data, cause):
    folder(tmp_path, ["a/0.png", "b/2.png"])
    (tmp_path / "a/1.jpg").write_bytes(data)
    dataset = sr.read(tmp_path)
    with pytest.raises(sr.SampleError, match=rf"a/1\.jpg: .*{cause}") as caught:
        whole_batch(dataset)
    assert caught.value.ids == (1,)
    assert whole_batch(dataset.select([0, 2]))["label"].tolist() == [0, 1]


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_pillows_globals_change_nothing(monkeypatch, format):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    data = encoded(picture(size=(64, 64)), format)
    assert decode(data).shape == (64, 64, 3)
    with pytest.raises(pixels.BadRecordError, match="cut off"):
        decode(data[:-500])


def test_the_limit_on_pixels_is_checked_from_the_header():
    png, jpg = encoded(picture(), "PNG"), encoded(picture(), "JPEG")
    header = b"IHDR" + struct.pack(">II", 60000, 60000) + png[24:29]
    at = jpg.index(b"\xff\xc0") + 5
    for data in (
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
        jpg[:at] + struct.pack(">HH", 60000, 60000) + jpg[at + 4 :],
    ):
        with pytest.raises(pixels.BadRecordError, match=r"60,000 x 60,000.*check_limits=False"):
            decode(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP", "TIFF"])
def test_fuzz(tmp_path, format):
    data = encoded(picture(), format, exif=exif(6))
    assert "refused" in fuzz(data, tmp_path / "a.jpg", count=25)


def test_labels_follow_the_sorted_class_names(tmp_path):
    names = ["Z/0.png", "a/0.png", "a/more/1.PNG", "a b/0.png", "train/0.png", "é/0.png"]
    folder(tmp_path, names[::-1])
    batch = whole_batch(sr.read(tmp_path, columns=["path", "class_name", "label"]))
    assert batch["path"] == names
    assert batch["class_name"] == ["Z", "a", "a", "a b", "train", "é"]
    assert (batch["label"].tolist(), batch["label"].dtype) == ([0, 1, 1, 2, 3, 4], np.int64)
    assert list(sr.read(tmp_path / "Z")[0]) == ["image"]
    with pytest.raises(ValueError, match="'label', which is not a column"):
        sr.read(tmp_path / "Z", columns=["label"])


def test_labels_alone_read_no_image_and_a_lost_file_is_no_bad_record(tmp_path):
    folder(tmp_path, ["a/0.png", "b/0.png"])
    labels, everything = sr.read(tmp_path, columns=["label"]), source_of(tmp_path)
    shutil.rmtree(tmp_path / "b")
    assert whole_batch(labels)["label"].tolist() == [0, 1]
    with pytest.raises(OSError, match=r"b/0\.png"):
        everything.batch(np.arange(2))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("train/cat/0 train/dog/0 val/cat/0", "train, val: splits"),
        ("train/0 test/0", "test, train: splits"),
        ("train/cat/0", "train: splits"),
        ("photos/cat/0 photos/dog/0", "such as cat, dog"),
        ("2023/cat/0 2023/dog/0 2024/cat/0 2024/dog/0", "such as cat, dog"),
        ("cat/0 dog/0 loose", r"loose\.png lies beside"),
    ],
)
def test_unclear_classes_are_refused_with_a_way_out(tmp_path, names, cause):
    folder(tmp_path, [f"{name}.png" for name in names.split()])
    with pytest.raises(ValueError, match=rf"{cause}.*columns=\['image', 'path'\]"):
        sr.read(tmp_path)
    assert len(sr.read(tmp_path, columns=["image", "path"])) == len(names.split())


def test_annotations_are_left_out_with_a_warning(tmp_path):
    folder(tmp_path, ["a/0.png", "a/1.unusual", "b/0.png"])
    (tmp_path / "a/0.xml").write_text("<box/>")
    (tmp_path / "DONE").touch()
    with pytest.warns(UserWarning, match=r"0\.xml is not an image"):
        data = sr.read(tmp_path, format="images")
    assert whole_batch(data)["label"].tolist() == [0, 0, 1]


def test_the_fingerprint_follows_names_and_content_but_not_place(tmp_path):
    first = folder(tmp_path / "first", ["a/0.png", "b/1.png"])
    original = source_of(first).fingerprint
    copy = shutil.copytree(first, tmp_path / "far/away")
    os.utime(copy / "a/0.png", (1, 1))
    assert source_of(copy).fingerprint == original
    (copy / "b").rename(copy / "c")
    (first / "a/0.png").write_bytes((first / "a/0.png").read_bytes()[::-1])
    assert len({original, source_of(copy).fingerprint, source_of(first).fingerprint}) == 3


def test_threads_and_workers_give_the_same_images(tmp_path):
    stored = [encoded(picture(size=(160, 120), seed=n), "JPEG", quality=95) for n in range(10)]
    for number, data in enumerate(stored):
        (tmp_path / f"{number}.jpg").write_bytes(data)
    for workers in 0, 1:
        [batch] = sr.Loader(sr.read(tmp_path), global_batch_size=10, workers=workers)
        for array, data in zip(batch["image"], stored, strict=True):
            assert_is_pillows(array, data)


@dataclass(slots=True)
class FarFile(File):
    is_local: ClassVar[bool] = False
    content: ClassVar[bytes] = encoded(picture(), "PNG")
    requests: ClassVar[list] = []

    def read(self, start, stop):
        self.requests.append(self.name)
        return self.content[start:stop]


def far_source(count):
    names = [f"{number // 1000:03}/{number:06}.png" for number in range(count)]
    files = [FarFile(f"far://b/{name}", len(FarFile.content), "1", name) for name in names]
    FarFile.requests.clear()
    return Images.open(ReadRequest(files, Options(), Cache.from_environment()))


def test_a_remote_image_is_fetched_once():
    source = far_source(100)
    assert len(FarFile.requests) == 32
    FarFile.requests.clear()
    plan = source.cache_plan()
    assert plan.boundaries.tolist() == list(range(101))
    assert plan.fetch(7) == plan.sizes[7] == len(FarFile.content)
    for _ in range(2):
        for array in source.batch(np.array([7, 3, 99]))["image"]:
            assert_is_pillows(array, FarFile.content)
    assert sorted(FarFile.requests) == [f"000/{number:06}.png" for number in (3, 7, 99)]


def test_a_copy_of_the_listing_lives_in_shared_buffers():
    source, buffers = far_source(20_000), []
    assert np.unique(np.diff(source.boundaries())).tolist() == [4, 5]
    pickled = cloudpickle.dumps(source, protocol=5, buffer_callback=buffers.append)
    tracemalloc.start()
    try:
        copy = pickle.loads(pickled, buffers=buffers)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert copy.length == 20_000
    assert len(pickled) + peak < 60_000
