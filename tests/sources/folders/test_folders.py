"""Folders as data tools write them: splits, companions, metadata, and files of any kind."""

import io
import json
import pickle
import random
import shutil
import subprocess
import tarfile
import uuid

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from PIL import Image

import samerun as sr

from reading import plain, reference_module, rows, whole_batch


def png(shade):
    Image.new("RGB", (2, 1), (shade,) * 3).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def parquet(**columns):
    pq.write_table(pa.table(columns), stream := io.BytesIO())
    return stream.getvalue()


def tar(*names):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name))
    return stream.getvalue()


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def own_names(names):
    """Return files of one row each, which holds the file's name."""
    return {
        name: parquet(name=[name]) if name.endswith("parquet") else lines({"name": name})
        for name in names.split()
    }


def names(path, **options):
    return " ".join(row["name"] for row in rows(sr.read(path, **options)))


def shades(data):
    return [image[0, 0, 0] for image in whole_batch(data)["image"]]


@pytest.fixture(params=["local", "remote"])
def put(request, tmp_path):
    """Write files in a folder called "test", which tells no split, and return that folder."""
    store = fsspec.filesystem("file" if request.param == "local" else "memory", auto_mkdir=True)
    root = f"{tmp_path}/test" if request.param == "local" else f"memory://{uuid.uuid4().hex}/test"

    def put(files):
        for name, content in files.items():
            store.pipe(f"{root}/{name}", content.encode() if isinstance(content, str) else content)
        return root

    return put


# Splits.


@pytest.mark.parametrize(
    ("train", "others", "splits"),
    [
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet", "test, train"),
        ("train.jsonl", "dev.jsonl test.jsonl a.jsonl b.jsonl c.jsonl", "dev, test, train"),
        ("Train/a.jsonl Train/test_1.jsonl", "Val/a.jsonl", "train, val"),
        ("de/train/a.jsonl en/train/a.jsonl", "en/test/a.jsonl", "test, train"),
        (
            "c4-train.00000-of-01024.jsonl",
            "c4-validation.00000-of-00008.jsonl",
            "train, validation",
        ),
        ("mnistTrain.jsonl", "mnistTest.jsonl", "test, train"),
        ("train.jsonl", "holdout.jsonl", "holdout, train"),
        (
            "train.jsonl",
            "devtest.jsonl evals/a.jsonl validate.jsonl",
            "devtest, evals, train, validate",
        ),
        ("sem_eval_train.jsonl", "sem_eval_test.jsonl", "test, train"),
        ("shard_0.jsonl shard_1.jsonl", "val.jsonl", "train, val"),
        ("train2017/test_tube.jsonl", "val2017/steam_train.jsonl", "train, val"),
        ("a_train/bus/1.jsonl a_train/train/1.jsonl", "a_test/train/1.jsonl", "test, train"),
        ("other_train.jsonl semEval_train.jsonl", "semEval_test.jsonl", "test, train"),
        ("a_train/train.jsonl", "a_train/val.jsonl a_test/test.jsonl", "test, train, val"),
        ("train/x_train.jsonl", "train/x_val.jsonl test/x_test.jsonl", "test, train, val"),
        (
            "train/a.jsonl train/b.jsonl train/test.jsonl train/train.jsonl",
            "val/a.jsonl",
            "train, val",
        ),
        ("train/a.jsonl", "eval/gsm8k/test.jsonl eval/gsm8k/train.jsonl", "eval, train"),
        ("train/a.jsonl", "test/rte_test.jsonl test/rte_train.jsonl", "test, train"),
        (
            "unit_test/train/a.jsonl web_dev/train/a.jsonl",
            "unit_test/test/a.jsonl web_dev/test/a.jsonl",
            "test, train",
        ),
        ("trainA/a.jsonl trainB/a.jsonl", "testA/a.jsonl testB/a.jsonl", "test, train"),
        ("eng.train.jsonl", "eng.testa.jsonl eng.testb.jsonl", "testa, testb, train"),
        ("train_extra.jsonl", "a.jsonl b.jsonl c.jsonl test.jsonl", "test, train"),
        ("x_train.jsonl", "x_test.jsonl a.jsonl b.jsonl c.jsonl", "test, train"),
        ("TrainSet.jsonl", "TestSet.jsonl", "test, train"),
        ("train2017/a.jsonl", "val2017/a.jsonl", "train, val"),
        ("Split-train/a.jsonl", "Split-eval/a.jsonl", "eval, train"),
        ("split=train/a.jsonl", "split=holdout/a.jsonl", "holdout, train"),
        ("test/train.jsonl", "test/test.jsonl", "test, train"),
        ("train-00000-of-00001.jsonl", "test_ood-00000-of-00001.jsonl", "test_ood, train"),
    ],
)
def test_splits_that_names_tell_give_a_warning_and_can_be_picked(put, train, others, splits):
    root = put(files := own_names(f"{train} {others}"))
    with pytest.warns(UserWarning, match=rf"splits {splits}\..*split='train'"):
        assert names(root).split() == sorted(files)
    assert names(root, split="train") == train
    with pytest.raises(ValueError, match=f"no split='trian'.*{repr(splits.split(', '))[1:-1]}"):
        sr.read(root, split="trian")


@pytest.mark.parametrize(
    "files",
    [
        "a.jsonl b.jsonl",
        "train-0.jsonl train-1.jsonl",
        "contest.jsonl latest.jsonl trainers.jsonl",
        "de-00000-of-00001.jsonl en-00000-of-00001.jsonl",
        "a.jsonl b.jsonl c.jsonl the_test_of_time.jsonl the_train_robbery.jsonl",
        "bus/a.jsonl train/a.jsonl",
        "a/src/main.jsonl a/test/main.jsonl b/src/main.jsonl",
        "api/index.jsonl guide/intro.jsonl guide/validation.jsonl",
    ],
)
def test_a_valid_folder_gives_no_warning(put, files):
    assert names(put(own_names(files))) == files


@pytest.mark.parametrize(
    ("files", "splits"),
    [
        ("data.jsonl test.jsonl", "test"),
        ("corpus.jsonl corpus_test.jsonl", "test"),
        ("data/00.jsonl data/01.jsonl val/00.jsonl", "val"),
        ("alpaca.jsonl dolly.jsonl test.jsonl val.jsonl", "test, val"),
    ],
)
def test_held_out_files_beside_others_that_tell_no_split_give_a_warning(put, files, splits):
    with pytest.warns(UserWarning, match=rf"splits {splits}, \(unnamed\)\..*Pass a narrower glob"):
        assert names(put(own_names(files))) == files


def test_a_folder_with_another_word_for_the_split_is_not_left_out_in_silence(put):
    root = put(own_names("a/train.jsonl a/validation.jsonl b/dev.jsonl b/train.jsonl"))
    with pytest.warns(UserWarning, match=r"leaves out .*b/dev\.jsonl"):
        assert names(root, split="validation") == "a/validation.jsonl"
    assert names([f"{root}/a", f"{root}/b"], split="validation") == "a/validation.jsonl b/dev.jsonl"
    assert names(root, split="train") == "a/train.jsonl b/train.jsonl"


def test_two_words_side_by_side_are_two_splits(put):
    root = put(own_names("a/holdout/1.jsonl a/test/1.jsonl b/holdout.jsonl b/test.jsonl"))
    assert names(root, split="test") == "a/test/1.jsonl b/test.jsonl"


def test_a_lone_split_keeps_the_classes_whose_names_hold_a_splits_word(put):
    files = "train/bullet_train/a.jsonl train/cat/a.jsonl train/test_tube/a.jsonl"
    root = put(own_names(files))
    assert names(root) == names(root, split="train") == files


@pytest.mark.parametrize("name", ["{}.jsonl", "{}/a.jsonl"])
def test_training_files_in_a_folder_that_may_be_held_out_are_warned_of(put, name):
    train, test = (f"human_eval/{name.format(split)}" for split in ("train", "test"))
    root = put(own_names(f"{train} {test} sft_train/a.jsonl"))
    with pytest.warns(UserWarning, match="human_eval/ too.*held out"):
        assert names(root, split="train") == f"{train} sft_train/a.jsonl"
    assert names(f"{root}/human_eval", split="train") == train


def test_trainval_is_a_split(put):
    root = put(own_names("test.jsonl trainval.jsonl"))
    with pytest.warns(UserWarning, match="splits test, trainval"):
        names(root)
    assert names(root, split="trainval") == "trainval.jsonl"
    with pytest.raises(ValueError, match="no split='train'"):
        names(root, split="train")


def test_splits_can_be_asked_for_together_or_by_their_usual_name(put):
    root = put(own_names("dev.jsonl extra.jsonl train.jsonl"))
    assert names([f"{root}/dev*", f"{root}/train.jsonl"]) == "dev.jsonl train.jsonl"
    assert names(root, split="validation") == names(f"{root}/*", split="dev") == "dev.jsonl"
    assert names(f"{root}/{{dev,train}}.jsonl", split="train") == "train.jsonl"
    assert names(root, split="extra") == "extra.jsonl"
    with pytest.raises(ValueError, match=r"no name in .* tells a split"):
        sr.read(f"{root}/extra*", split="train")
    with pytest.raises(TypeError, match="split=0 is not the name"):
        sr.read(root, split=0)


def test_splits_with_other_columns_are_named_in_the_error(put):
    root = put({"train.csv": "x,y\n1,2\n", "test.csv": "x\n3\n", "sample_submission.csv": "y\n0\n"})
    with pytest.raises(ValueError, match=r"lacks the column.*splits test, train.*split='train'"):
        sr.read(root)
    assert rows(sr.read(root, split="train")) == [{"x": 1, "y": 2}]


CARD = """---
license: mit
configs:
- config_name: other
  data_files: other/*
- config_name: default
  data_files:
  - split: train
    path: [a.jsonl, "more/**/*.jsonl"]
  - split: no
    path: ./b*
---
# A data set
"""


@pytest.mark.parametrize("card", [CARD, "\ufeff" + CARD.replace("\n", "\r\n")])
def test_a_readme_names_the_splits(put, card):
    root = put(own_names("a.jsonl b.jsonl more/c.jsonl other/d.jsonl") | {"README.md": card})
    with pytest.warns(UserWarning, match="splits no, train"):
        assert len(sr.read(root)) == 4
    assert names(root, split="train") == "a.jsonl more/c.jsonl"
    assert names(root, split="no") == "b.jsonl"


@pytest.mark.parametrize(
    ("card", "message"),
    [
        (CARD.replace("default", "second"), r"several configs \(other, second\)"),
        (CARD.replace("]", ""), r"YAML at the top of .*README\.md"),
        (CARD.replace("path:", "where:"), r"YAML at the top of .*README\.md"),
        (CARD.replace("a.jsonl", "gone.jsonl"), "has no file of split='train'"),
    ],
)
def test_a_readme_that_does_not_settle_the_split_is_named(put, card, message):
    root = put(own_names("a.jsonl") | {"README.md": card})
    assert names(root) == "a.jsonl"
    with pytest.raises(ValueError, match=message):
        sr.read(root, split="train")


def test_a_split_resumes_and_is_not_taken_for_another(put):
    root = put(
        {f"{split}.jsonl": lines(*({"x": i} for i in range(9))) for split in ("train", "val")}
    )
    first, second, other = (
        sr.Loader(sr.read(root, split=split), global_batch_size=2, shuffle=True)
        for split in ("train", "train", "val")
    )
    list(first.steps(until=2))
    second.load_state_dict(state := first.state_dict())
    assert plain(list(second)) == plain(list(first))
    with pytest.raises(sr.ResumeError):
        other.load_state_dict(state)


PHOTOS = ["train/bus/0", "train/car/1", "train/train/2", "val/bus/3", "val/train/4"]


def test_the_splits_of_an_image_folder_number_their_classes_alike(put):
    root = put({f"photos/{name}.png": png(shade) for shade, name in enumerate(PHOTOS)})
    columns = ["label", "class_name", "path"]
    assert plain(whole_batch(sr.read(root, split="val", columns=columns))) == {
        "label": [0, 2],
        "class_name": ["bus", "train"],
        "path": ["bus/3.png", "train/4.png"],
    }
    train = sr.read(root, split="train")
    assert rows(train) == rows(sr.read(f"{root}/photos/train"))
    assert shades(train) == whole_batch(train)["label"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="split='train'"):
        sr.read(f"{root}/photos")
    with pytest.warns(UserWarning, match="splits train, val"):
        assert len(sr.read(root, columns=["image"])) == 5


def test_labels_ignore_a_class_called_train_and_the_splits_extensions(put):
    found = "x_train/bus/1.png x_train/car/1.png x_train/train/1.png x_test/train/1.PNG"
    root = put(dict.fromkeys(f"{found} x_test/car/1.JPEG".split(), png(1)))
    for split, labels in ("train", [0, 1, 2]), ("test", [1, 2]):
        assert [row["label"] for row in sr.read(root, split=split, columns=["label"])] == labels


@pytest.mark.parametrize("put", ["local"], indirect=True)
def test_a_splits_own_folder_warns_if_its_labels_differ(put):
    root = put({f"{name}.png": png(0) for name in PHOTOS})
    with pytest.warns(UserWarning, match=r"'train' has the label 1 here and 2 there.*split="):
        assert whole_batch(sr.read(f"{root}/val"))["label"].tolist() == [0, 1]


def test_a_class_or_a_photo_may_be_called_train_or_test(put):
    root = put({name: png(0) for name in ("car/1.png", "car/test.png", "train/1.png")})
    assert whole_batch(sr.read(root))["label"].tolist() == [0, 0, 1]
    put({"bus/1.png": png(0)})
    with pytest.raises(ValueError, match="classes, it seems, and not splits"):
        sr.read(root, split="train")


# Companions.

SCRIPT = "import datasets\n\nclass Corpus(datasets.GeneratorBasedBuilder): ...\n"
REPOSITORY = {
    "README.md": "---\nlicense: mit\n---\n![](assets/plot.png)",
    ".gitattributes": "*.parquet filter=lfs",
    "dataset_infos.json": "{}",
    "corpus.py": SCRIPT,
    "LICENSE": "MIT",
}


@pytest.mark.parametrize(
    ("data", "beside"),
    [
        ("data/train-00000-of-00001.parquet", REPOSITORY),
        ("data/a.jsonl", REPOSITORY | {"assets/plot.png": png(0), "requirements.txt": "numpy"}),
        ("a.jsonl", {"README.md": CARD, "notes.txt": "Notes", "other/figure.png": png(0)}),
        ("a.jsonl", {"metadata.json": '{"rows": 1}', "prepare.sh": "true", "SHA256SUMS": "0 a"}),
        ("part-0.snappy.parquet", {"_SUCCESS": "", ".part-0.snappy.parquet.crc": "crc"}),
    ],
)
def test_companions_are_passed_over(put, data, beside):
    root = put(own_names(data) | beside)
    assert names(root) == names(root, format=data.rpartition(".")[2]) == data


def test_a_script_beside_text_is_data_except_in_a_repository(put):
    root = put({"a.txt": "one", "corpus.py": "two"})
    released = sr.Loader(sr.read(root), global_batch_size=2)
    assert rows(sr.read(root)) == [{"text": "one"}, {"text": "two"}]
    put({"README.md": "A corpus"})
    data = sr.read(root)
    assert rows(data) == [{"text": "one"}]
    with pytest.raises(sr.ResumeError, match=r"corpus\.py was read as data.*list of the files"):
        sr.Loader(data, global_batch_size=2).load_state_dict(released.state_dict())
    listed = sr.read([f"{root}/a.txt", f"{root}/corpus.py"])
    sr.Loader(listed, global_batch_size=2).load_state_dict(released.state_dict())


def test_what_img2dataset_writes_is_read_as_its_archives(put):
    shard = {".tar": tar("a.txt"), ".parquet": parquet(url=["u"]), "_stats.json": '{"count": 1}'}
    root = put({f"0000{n}{end}": content for n in (0, 1) for end, content in shard.items()})
    assert rows(sr.read(root)) == [{"__key__": "a", "txt": ""}] * 2
    assert rows(sr.read(root, format="parquet")) == [{"url": "u"}] * 2


@pytest.mark.engines
def test_a_tfds_folder_is_read_with_no_options(put, tmp_path):
    tf = reference_module("tensorflow")

    def shard(label):
        feature = tf.train.Feature(int64_list=tf.train.Int64List(value=[label]))
        example = tf.train.Example(features=tf.train.Features(feature={"label": feature}))
        with tf.io.TFRecordWriter(str(tmp_path / "shard")) as writer:
            writer.write(example.SerializeToString())
        return (tmp_path / "shard").read_bytes()

    beside = ["dataset_info.json", "features.json", "label.labels.txt", "text.text.subwords"]
    files = dict.fromkeys(beside, "{}") | {"my_set-train.tfrecord-00000-of-00001": shard(1)}
    root = put({f"1.0.0/{name}": content for name, content in files.items()})
    assert rows(sr.read(root)) == [{"label": 1}]
    put({"1.0.0/my_set-test.tfrecord-00000-of-00001": shard(2)})
    with pytest.warns(UserWarning, match="splits test, train"):
        assert rows(sr.read(root)) == [{"label": 2}, {"label": 1}]
    assert rows(sr.read(root, split="test")) == [{"label": 2}]


@pytest.mark.engines
def test_hugging_faces_own_folders_match_its_reader(tmp_path):
    datasets = reference_module("datasets")
    images = [{"bytes": png(shade), "path": None} for shade in range(3)]
    table = datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())
    datasets.DatasetDict(few=table.select([2]), all=table).save_to_disk(tmp_path)
    for split, loaded in datasets.load_from_disk(tmp_path).items():
        ours = rows(sr.read(tmp_path, split=split, image_columns=["image"]))
        assert ours == [{"image": np.array(row["image"]).tolist()} for row in loaded]


# Metadata.

CAPTIONS = [("b/2.png", "two", 2), ("./1.png", "one", 1), ("b\\2.png", "again", 3)]
RECORDS = [dict(zip(["file_name", "text", "label"], row, strict=True)) for row in CAPTIONS]
TABLES = {
    "metadata.jsonl": lines(*RECORDS),
    "metadata.csv": "file_name,text,label\n" + "".join(f"{a},{b},{c}\n" for a, b, c in CAPTIONS),
    "metadata.parquet": parquet(**{key: [row[key] for row in RECORDS] for key in RECORDS[0]}),
}
IMAGES = {"1.png": png(1), "b/2.png": png(2)}


@pytest.mark.parametrize("table", TABLES)
def test_images_are_joined_with_their_metadata(put, table):
    data = sr.read(root := put(IMAGES | {table: TABLES[table], "README.md": "Photos"}))
    batch = whole_batch(pickle.loads(pickle.dumps(data)))
    assert list(batch) == list(data[0]) == ["image", "file_name", "text", "label"]
    assert (shades(data), batch["text"]) == ([1, 2, 2], ["one", "two", "again"])
    assert batch["label"].dtype == np.int64
    assert shades(data.filter(pc.field("label") == 1)) == [1]
    assert sr.read(root, columns=["text", "path"])[1] == {"text": "two", "path": "b/2.png"}
    assert sr.read(root, columns=["image"], images="bytes")[0] == {"image": png(1)}
    assert len(sr.read(root, format="images", columns=["image"])) == 2


def test_metadata_of_each_split_or_of_all_is_joined(put):
    def table(*files):
        return lines(*({"file_name": name, "text": name} for name in files))

    images = {"train/a.png": png(1), "test/a.png": png(2)}
    files = {f"{folder}/{name}": image for folder in "xy" for name, image in images.items()}
    files |= {f"x/{split}/metadata.jsonl": table("a.png") for split in ("train", "test")}
    root = put(files | {"y/metadata.jsonl": table(*images)})
    for folder in "xy":
        assert shades(sr.read(f"{root}/{folder}", split="train")) == [1]
        with pytest.warns(UserWarning, match="splits test, train"):
            assert shades(sr.read(f"{root}/{folder}")) == [2, 1]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (lines({"file_name": "9.png"}), r"metadata\.jsonl names .*9\.png, which is not among"),
        (lines({"file_name": "../1.png"}), r"1\.png, which is not among"),
        (lines({"file": "1.png"}), r"metadata\.jsonl has no column 'file_name'"),
        (lines({"file_name": "1.png"}, {"x": 1}), r"Row 1 .* has no file_name"),
        (lines({"file_name": "1.png"}) + b'{"file_', r"row 1 .*metadata\.jsonl.*file is unknown"),
    ],
)
def test_metadata_that_does_not_fit_is_named(put, table, message):
    with pytest.raises(ValueError, match=message):
        sr.read(put(IMAGES | {"metadata.jsonl": table}))


def test_a_spreadsheets_metadata_is_read_like_any_csv_file(put):
    table = "Photos of 2024\r\n\r\nFile Name;text;score\r\n1.png;café;0,5\r\nb/2.png;two;1,5\r\n"
    data = sr.read(put(IMAGES | {"metadata.csv": table.encode("utf-16")}), images="bytes")
    assert data[0] == {"image": png(1), "File Name": "1.png", "text": "café", "score": 0.5}


def test_an_image_without_metadata_is_named(put):
    with pytest.warns(UserWarning, match=r"b/2\.png has no row in metadata\.jsonl"):
        assert shades(sr.read(put(IMAGES | {"metadata.jsonl": lines(RECORDS[1])}))) == [1]


def test_a_state_covers_the_metadata(put):
    root = put(IMAGES | {"metadata.csv": TABLES["metadata.csv"]})
    state = sr.Loader(sr.read(root), global_batch_size=1).state_dict()
    sr.Loader(sr.read(root), global_batch_size=1).load_state_dict(state)
    put({"metadata.csv": TABLES["metadata.csv"].replace("one", "uno!")})
    with pytest.raises(sr.ResumeError, match="fingerprint"):
        sr.Loader(sr.read(root), global_batch_size=1).load_state_dict(state)


# Files of any kind.


def test_any_files_are_rows_of_bytes(put):
    files = {"no/a.wav": b"RIFF", "no/b.md": b"", "yes/c": b"\x1f\x8b\x08"}
    root = put(files | {"README.md": "Sounds", "no/.DS_Store": "x"})
    expected = [{"bytes": v, "path": k, "label": int(k[0] == "y")} for k, v in files.items()]
    assert rows(sr.read(root, format="bytes")) == expected
    assert rows(sr.read(f"{root}/yes", format="bytes")) == [{"bytes": files["yes/c"], "path": "c"}]
    put({"metadata.csv": "file_name,seconds\n" + "".join(f"{name},1.5\n" for name in files)})
    joined = {"bytes": b"RIFF", "path": "no/a.wav", "file_name": "no/a.wav", "seconds": 1.5}
    assert sr.read(root, format="bytes")[0] == joined


# JsonColumns of images.


@pytest.mark.parametrize("wrap", [bytes, lambda image: {"bytes": image, "path": "a.png"}])
def test_a_column_of_encoded_images_is_decoded(put, wrap):
    root = put(
        {"a.parquet": parquet(image=[wrap(png(7)), None], n=[1, 2], all=[[wrap(png(8))], []])}
    )
    data = sr.read(root, image_columns=["image", "all"])
    assert rows(data) == [
        {"image": [[[7] * 3] * 2], "n": 1, "all": [[[[8] * 3] * 2]]},
        {"image": None, "n": 2, "all": []},
    ]
    assert plain(whole_batch(data)["image"]) == [[[[7] * 3] * 2], None]
    assert rows(data.filter(pc.field("n") == 1)) == rows(data)[:1]
    assert sr.read(root, image_columns=["image"], images="pil")[0]["image"].size == (2, 1)
    stored = sr.read(root, image_columns=["image"], images="bytes", fill={"image": b""})
    assert whole_batch(stored)["image"] == [png(7), b""]


def test_a_numpy_archives_bytes_are_decoded_too(tmp_path):
    np.savez(tmp_path / "a.npz", image=[png(1), png(2)], n=np.array([1, 2], "u1"))
    data = sr.read(tmp_path, image_columns=["image"])
    assert shades(data) == shades(data.map(dict)) == [1, 2]
    assert whole_batch(data)["n"].dtype == np.uint8
    assert [row["n"] for row in data] == [1, 2]


def test_a_bad_image_is_a_bad_row_and_a_wrong_column_is_named(put):
    images = [{"bytes": data, "path": "a.png"} for data in (png(1), png(1)[:30], None)]
    root = put({"a.parquet": parquet(image=images, n=[0, 1, 2])})
    data = sr.read(root, image_columns=["image"])
    for row, reason in (1, "damaged or cut off"), (2, "only its path"):
        with pytest.raises(sr.SampleError, match=rf"row {row} .*a\.parquet.*'image'.*{reason}"):
            data[row]
    with pytest.raises(ValueError, match=r"'n', which holds int64"):
        sr.read(root, image_columns=["n"])
    with pytest.raises(ValueError, match=r"'img', which is not a column.*'image', 'n'"):
        sr.read(root, image_columns=["img"])


def test_files_with_image_columns_can_be_added(put):
    def loader():
        return sr.Loader(sr.read(root, image_columns=["image"]), global_batch_size=1)

    root = put({"a.parquet": parquet(image=[png(0), png(1)])})
    list((first := loader()).steps(until=1))
    put({"b.parquet": parquet(image=[png(2)])})
    (second := loader()).load_state_dict(first.state_dict(), on_change="extend")
    assert [batch["image"][0][0, 0, 0] for batch in second] == [1, 2]


@pytest.mark.parametrize("put", ["local"], indirect=True)
def test_workers_give_the_same_rows(put):
    root = put(IMAGES | {"metadata.csv": TABLES["metadata.csv"]})
    parts = [sr.read(root), sr.read(root, format="bytes", image_columns=["bytes"])]
    data = sr.concat([part.map(repr) for part in parts])
    here, there = (list(sr.Loader(data, global_batch_size=2, workers=n)) for n in (0, 1))
    assert here == there


# Archives.


@pytest.mark.parametrize(
    ("odd", "named"),
    [
        (["x.jpeg", "x.cls"], r"x\.jpeg"),
        (["v1.2.jpg", "v1.2.cls"], r"v1\.2\.cls"),
        (["c.1.jpg", "c.1.cls"], r"c\.1\.cls"),
    ],
)
def test_samples_whose_names_give_other_columns_are_named(put, odd, named):
    usual = [f"{key}.{column}" for key in "abc" for column in ("jpg", "cls")]
    for files in {"0.tar": tar(*usual, *odd)}, {"0.tar": tar(*usual), "1.tar": tar(*odd)}:
        root = put(files)
        for _ in range(2):  # The second time, the index is in the cache.
            with pytest.warns(UserWarning, match=rf"{named}.*\.tar.*usual 'cls', 'jpg'"):
                sr.read(root)


def test_optional_members_and_capitals_give_no_warning(put):
    root = put({"0.tar": tar("a.jpg", "a.cls", "b.JPG", "b.cls", "c.jpg", "d.jpg", "d.seg.jpg")})
    assert list(whole_batch(sr.read(root, columns=["__key__"]))["__key__"]) == [*"abcd"]
    put({"0.tar": tar("a.jpg", "a.cls", "b.JPG", "b.cls", "c.jpg", "d.jpg", "d.cls", "d.seg.jpg")})
    assert len(sr.read(root)) == 4


# Names and compression.


@pytest.mark.parametrize("put", ["local"], indirect=True)
def test_brackets_may_be_part_of_a_name(put):
    root = put(own_names("set[1]/a.jsonl set[1]/b[2].jsonl"))
    assert names(f"{root}/set[1]/[a].jsonl") == names(f"{root}/*[1]/a*") == "set[1]/a.jsonl"
    assert names(f"{root}/set[1]/*[2].jsonl") == "set[1]/b[2].jsonl"
    put(own_names("set1/a.jsonl"))
    with pytest.warns(UserWarning, match=r"brackets.*set\[\[\]1\]"):
        assert names(f"{root}/set[1]/*") == "set1/a.jsonl"
    assert names(f"{root}/set[[]1]/a*") == "set[1]/a.jsonl"


@pytest.mark.parametrize("put", ["remote"], indirect=True)
def test_brackets_in_a_url_get_a_hint(put):
    root = put(own_names("set[1]/a.jsonl"))
    with pytest.raises(FileNotFoundError, match=r"brackets.*\[\[\]"):
        sr.read(f"{root}/set[1]/*.jsonl")
    assert names(f"{root}/set[[]1]/*.jsonl") == "set[1]/a.jsonl"


@pytest.mark.skipif(not shutil.which("zstd"), reason="needs the zstd command")
def test_zstd_with_a_long_window_is_read_and_its_damage_is_seen(put):
    records = [{"x": random.Random(i).random()} for i in range(500)]
    command = ["zstd", "--long=31", "-c"]
    packed = subprocess.run(command, input=lines(*records), capture_output=True, check=True).stdout
    root = put({"a.jsonl.zst": packed * 2, "b": packed, "c": packed[:-3], "d": packed + b"junk"})
    assert rows(sr.read(f"{root}/a.jsonl.zst")) == records * 2
    assert rows(sr.read(f"{root}/b")) == records
    for name in "cd":
        with pytest.raises(ValueError, match="damaged or cut-off zstd"):
            sr.read(f"{root}/{name}", format="jsonl")
