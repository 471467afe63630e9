"""examples/correlator.py."""

import hashlib
import re

import numpy as np
import pytest
import torch

import samerun as sr

SCRIPT = "correlator"


@pytest.mark.slow
def test_the_sums_are_those_of_plain_integers_also_after_a_kill_and_a_resize(example):
    def results(output):
        return [line for line in output.splitlines() if "samples a second" not in line]

    output = example.quick()
    assert re.search(r"6 new blocks on 1 rank\(s\): [\d.]+ million samples a second", output)
    assert "All 18,972,672 visibilities equal a direct NumPy sum." in output
    assert "192 of 192 delays are recovered." in output
    # A step has two blocks, so the third rank has none.
    resumed = example.killed_and_resumed(once_there_is="quick-*/visibilities.pt", ranks=3)
    assert re.search(r"[24] new blocks on 3 rank", resumed)
    assert results(resumed) == results(output)

    [checkpoint] = example.folder.glob("resumed/*/visibilities.pt")
    saved = torch.load(checkpoint)["visibilities"].numpy()
    assert output.endswith(f"digest {hashlib.sha256(saved.tobytes()).hexdigest()}\n")
    channels, (i, j) = [0, 15, 16, 500, 1023], np.triu_indices(192)
    data = sr.Dataset(range(6)).map(example.module.observe).map(example.module.filter_bank)
    z = np.concatenate([block[channels] for block in data], axis=2).astype(np.int64)
    assert (z.min(), z.max()) == (-7, 7)
    for (a, b), ours in zip(np.moveaxis(z, -1, 1), saved[channels], strict=True):
        assert np.array_equal(ours[:, 0], (a @ a.T + b @ b.T)[i, j])
        assert np.array_equal(ours[:, 1], (b @ a.T - a @ b.T)[i, j])


def test_the_filter_bank_keeps_a_tone_between_two_channels_out_of_the_others(example):
    """A plain Fourier transform would put a third as much into the next two."""
    tone = 2 * np.cos(2 * np.pi * 300.5 / 2048 * np.arange(67 * 2048))
    spectra = example.module.filter_bank(np.tile(tone, (192, 1)))
    assert np.flatnonzero(spectra.any(axis=(1, 2, 3))).tolist() == [300, 301]


def test_the_direct_sum_notices_one_wrong_value(example):
    spectra = np.full((2, 192, 64, 2), -7, np.int8)
    visibilities = torch.zeros(2, 192 * 193 // 2, 2, dtype=torch.int32)
    example.module.correlate(torch.from_numpy(spectra), visibilities)
    assert (visibilities == torch.tensor([98 * 64, 0])).all()
    assert example.module.count_differences(visibilities.numpy(), [spectra]) == 0
    visibilities[1, 5, 1] += 1
    assert example.module.count_differences(visibilities.numpy(), [spectra]) == 1


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short", b"other bytes"])
def test_a_damaged_checkpoint_is_named(example, content):
    (checkpoint := example.folder / "visibilities.pt").write_bytes(content)
    with pytest.raises(SystemExit, match=r"visibilities\.pt cannot be read\. Delete it"):
        example.module.integrate(sr.Loader(range(2), global_batch_size=2), checkpoint)
