import pytest

from samerun._dataset.operations.saving import save


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(save, "GROUP_LIMITS", (4, 1 << 20))
    monkeypatch.setattr(save, "SHARD_LIMITS", (8, 1 << 20))
