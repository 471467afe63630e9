import pytest

from samerun._world import Placement, World
from samerun.torch._comm.init import gpu_index, warn_of_hidden_peers


@pytest.mark.parametrize(("visible", "index"), [(4, 2), (8, 2), (1, 0)])
def test_a_rank_takes_the_gpu_of_its_local_rank_or_the_only_one_it_sees(visible, index):
    assert gpu_index(Placement("Slurm", World(6, 8), 2, 4), visible) == index


@pytest.mark.parametrize(
    ("local_rank", "local_size", "message"),
    [
        (0, 4, "4 ranks or more, but they see only 2 GPUs"),
        (2, None, "3 ranks or more, but they see only 2 GPUs"),
        (None, None, "Set LOCAL_RANK"),
    ],
)
def test_a_rank_without_a_gpu_of_its_own_is_refused(local_rank, local_size, message):
    with pytest.raises(ValueError, match=message):
        gpu_index(Placement("RANK", World(0, 8), local_rank, local_size), 2)


def test_gpus_that_slurm_hides_from_their_peers_get_a_warning(monkeypatch):
    second = Placement("Slurm", World(1, 2), local_rank=1)
    warn_of_hidden_peers(second, visible=1)
    monkeypatch.setenv("SLURM_TRES_PER_TASK", "cpu=4,gres/gpu=1")
    warn_of_hidden_peers(second, visible=2)
    with pytest.warns(UserWarning, match="--gpu-bind=none"):
        warn_of_hidden_peers(second, visible=1)
