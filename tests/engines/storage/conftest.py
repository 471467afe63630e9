"""A real MinIO on loopback, one for each test module that asks for it."""

import uuid

import pytest

from servers import KEY, SECRET, Minio, isolate


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.mktemp("home"))
        server = Minio(tmp_path_factory.mktemp("minio"))
        patch.setenv("AWS_ENDPOINT_URL", server.url)
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        try:
            server.start()
            yield server
        finally:
            server.stop()
            server.client.close()


@pytest.fixture
def bucket(minio):
    minio.client.create_bucket(Bucket=(name := f"b{uuid.uuid4().hex}"))
    return name
