import pytest

from samerun._dataset.operations import saving


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(saving, "GROUP_LIMITS", (4, 1 << 20))
    monkeypatch.setattr(saving, "SHARD_LIMITS", (8, 1 << 20))
