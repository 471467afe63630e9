"""A URL is never taken for a local folder named `s3:`."""

import os
from pathlib import Path

import pytest

from samerun._storage.paths import local_path


@pytest.mark.parametrize("form", [str, Path, os.path.abspath])
@pytest.mark.parametrize("url", ["s3://b/x", "gs://b/x", "hf://datasets/a/b", "https://host/x"])
def test_a_url_is_refused_in_whatever_form_it_arrives(url, form):
    with pytest.raises(ValueError, match=f"The folder must be a local path, but {url} is a URL"):
        local_path(form(url), "The folder")


@pytest.mark.parametrize("url", ["S3://b", "r2://b/x", "simplecache::s3://b/x", Path("s3://")])
def test_any_scheme_is_refused(url):
    with pytest.raises(ValueError, match="is a URL"):
        local_path(url, "The folder")


def test_a_cloud_path_object_is_not_taken_for_its_local_copy():
    class CloudPath:
        def __str__(self):
            return "s3://b/x"

        def __fspath__(self):
            return "/tmp/copies/b/x"

    with pytest.raises(ValueError, match="s3://b/x is a URL"):
        local_path(CloudPath(), "The folder")


def test_the_error_shows_no_secret():
    with pytest.raises(ValueError, match="but https://host/x is a URL"):
        local_path("https://me:secret@host/x?signature=secret", "The folder")


@pytest.mark.parametrize("path", ["runs/a", "/runs/12:30/a", "a:b/c", "c:/x", "a%20b", "~/a", ""])
def test_local_paths_stay_as_they_are(path):
    assert local_path(path, "The folder") == local_path(Path(path), "The folder") == Path(path)


@pytest.mark.parametrize("url", ["file:///a%20b", Path("file:///a%20b"), "file://localhost/a b"])
def test_a_file_url_is_local(url):
    assert local_path(url, "The folder") == Path("/a b")


def test_an_existing_folder_named_like_a_scheme_opens_by_its_absolute_path(tmp_path):
    (folder := tmp_path / "s3:" / "b").mkdir(parents=True)
    assert local_path(folder, "The folder") == folder


def test_what_is_no_path_is_refused():
    with pytest.raises(TypeError, match="The folder must be a str or a Path, not None"):
        local_path(None, "The folder")
