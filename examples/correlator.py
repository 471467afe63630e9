"""Cross-correlate the 192 inputs of a radio telescope, on a simulated sky.

The sizes are those of the Tianlai array (Wang et al., arXiv 2406.19013). A filter bank turns each
input into 1,024 channels, rounded to 4 + 4 bits. For each channel and pair of inputs, the
*visibility* is the sum of z_i conj(z_j) over time.

Nothing is trained, so there is no `Run`. A `Loader` deals blocks of time to the ranks, and its
state goes into the checkpoint. Integers add up to the same sum in any order, so a plain all-reduce
is exact.

python examples/correlator.py
samerun launch -n 2 examples/correlator.py --quick
"""

import argparse
import hashlib
import pickle
import sys
import time
from pathlib import Path

import numpy as np
import torch

import samerun as sr
from samerun.torch import init

INPUTS, POINTS, TAPS = 192, 2048, 4
CHANNELS = POINTS // 2
PAIRS = np.triu_indices(INPUTS)  # (0, 0), (0, 1), ... (0, 191), (1, 1), ...
SPECTRA = 64  # in a block
BAND = 16  # channels that are multiplied at a time, to stay in the cache

# The source, and each receiver's own noise, in levels of an 8-bit digitizer. The source is a
# hundredth of an input's power, so it shows only in the sums.
SOURCE, NOISE = 2, 20
LONGEST_DELAY = 100  # samples
DELAYS = np.random.default_rng(0).integers(LONGEST_DELAY + 1, size=INPUTS)

# A sinc under a Hamming window, scaled so that the noise has a spread of 2.5 of the 7 levels.
WINDOW = np.sinc(np.arange(TAPS * POINTS) / POINTS - TAPS / 2) * np.hamming(TAPS * POINTS)
WINDOW *= 2.5 / (NOISE * np.sqrt(np.square(WINDOW).sum() / 2))
WINDOW = WINDOW.astype(np.float32).reshape(TAPS, POINTS)


def observe(_block):
    """Return a block of 8-bit voltages, by input: one source with each input's delay, and noise."""
    rng = sr.rng()  # It depends on the block's number, and not on the rank that makes it.
    length = (SPECTRA + TAPS - 1) * POINTS
    source = SOURCE * rng.standard_normal(LONGEST_DELAY + length, dtype=np.float32)
    voltages = np.empty((INPUTS, length), np.int8)
    for row, delay in zip(voltages, DELAYS, strict=True):
        noise = NOISE * rng.standard_normal(length, dtype=np.float32)
        row[:] = np.rint(source[LONGEST_DELAY - delay :][:length] + noise).clip(-127, 127)
    return voltages


def filter_bank(voltages):
    """Return the spectra, from -7 to 7, by channel, input, time, and real or imaginary part."""
    spectra = np.empty((CHANNELS, INPUTS, SPECTRA, 2), np.int8)
    for number, samples in enumerate(voltages):
        frames = samples.astype(np.float32).reshape(-1, POINTS)
        folded = sum(frames[tap : tap + SPECTRA] * WINDOW[tap] for tap in range(TAPS))
        z = np.fft.rfft(folded)[:, :CHANNELS].T
        spectra[:, number, :, 0] = np.rint(z.real).clip(-7, 7)
        spectra[:, number, :, 1] = np.rint(z.imag).clip(-7, 7)
    return spectra


def correlate(spectra, visibilities):
    """Add a block's products to `visibilities`, by channel, pair, and real or imaginary part."""
    for band, total in zip(spectra.split(BAND), visibilities.split(BAND), strict=True):
        z = torch.view_as_complex(band.to(total.device, torch.float32))
        # A product is a whole number of at most 98, so float32 adds 171,000 without rounding.
        total += torch.view_as_real((z @ z.mH)[:, *PAIRS]).int()


def integrate(loader, checkpoint):
    """Return the visibilities of the loader's blocks, and how many blocks were new."""
    device = init()
    # int32 holds the sums of 21 million spectra.
    visibilities = torch.zeros(CHANNELS, len(PAIRS[0]), 2, dtype=torch.int32)
    if checkpoint.exists():
        try:
            saved = torch.load(checkpoint)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
            sys.exit(f"{checkpoint} cannot be read. Delete it to start again.")
        loader.load_state_dict(saved["loader"])  # It fits any number of ranks.
        visibilities = saved["visibilities"]
    new_blocks = 0
    for step in loader.steps(until=len(loader)):
        new = torch.zeros_like(visibilities, device=device)
        for micro in step.micro_batches:  # A rank that has none adds zeros.
            correlate(micro.batch[0], new)
        if loader.world.world_size > 1:
            torch.distributed.all_reduce(new)
        visibilities += new.cpu()
        new_blocks += step.size
        if loader.world.rank == 0:
            # After a kill, the file has the sum and the position of one and the same step.
            state = {"loader": loader.state_dict(), "visibilities": visibilities}
            torch.save(state, checkpoint.with_suffix(".partial"))
            checkpoint.with_suffix(".partial").replace(checkpoint)
    return visibilities.numpy(), new_blocks


def as_complex(parts):
    return parts[..., 0] + 1j * parts[..., 1]


def count_differences(visibilities, data):
    """Compare with one NumPy sum over all of time, in float64, where these integers are exact."""
    blocks, count = list(data), 0
    for channel, ours in enumerate(visibilities):
        z = as_complex(np.concatenate([block[channel] for block in blocks], axis=1))
        count += np.count_nonzero((z @ z.conj().T)[PAIRS] != as_complex(ours))
    return count


def lags_of(visibilities):
    """Return input 0's correlation with each input, by lag, from -1,024 to 1,023 samples."""
    spectrum = as_complex(visibilities[:, :INPUTS]).conj()
    return np.fft.fftshift(np.fft.irfft(spectrum, POINTS, axis=0), axes=0)


def plot(path, lags, delays):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("For a plot, run `pip install matplotlib` and start this again.")
        return
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(np.arange(POINTS) - CHANNELS, lags[:, 1] / lags[CHANNELS, 0], linewidth=0.7)
    left.set(xlabel="Lag, in samples", ylabel="Correlation of inputs 0 and 1")
    right.plot(DELAYS - DELAYS[0], delays, ".")
    right.set(xlabel="Simulated delay behind input 0, in samples", ylabel="Recovered delay")
    figure.savefig(path)
    print(f"The plot is {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default="runs/correlator")
    parser.add_argument("--quick", action="store_true", help="6 blocks in place of 24")
    args = parser.parse_args()
    # A resume does not compare code, so each version of this script has a folder.
    version = hashlib.sha256(Path(__file__).read_bytes())
    folder = args.folder / f"{'quick' if args.quick else 'full'}-{version.hexdigest()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    blocks = 6 if args.quick else 24

    init()
    torch.set_num_threads(1)  # A rank is one core. The sums do not depend on it.
    data = sr.Dataset(range(blocks)).map(observe).map(filter_bank)
    loader = sr.Loader(data, global_batch_size=blocks // 3, micro_batch_size=1, output="torch")
    start = time.perf_counter()
    visibilities, new_blocks = integrate(loader, folder / "visibilities.pt")
    rate = new_blocks * INPUTS * SPECTRA * POINTS / (time.perf_counter() - start)
    if loader.world.rank != 0:
        return

    print(f"{INPUTS} inputs, {CHANNELS:,} channels, {blocks * SPECTRA:,} spectra")
    if new_blocks:
        work = f"{new_blocks} new blocks on {loader.world.world_size} rank(s)"
        print(f"{work}: {rate / 1e6:.1f} million samples a second")
    if differences := count_differences(visibilities, data):
        sys.exit(
            f"{differences:,} visibilities differ from a direct NumPy sum. If the checkpoint is "
            f"damaged, delete {folder}."
        )
    print(f"All {visibilities[..., 0].size:,} visibilities equal a direct NumPy sum.")
    lags = lags_of(visibilities)
    delays = lags.argmax(axis=0) - CHANNELS
    print(f"{np.count_nonzero(delays == DELAYS - DELAYS[0])} of {INPUTS} delays are recovered.")
    plot(folder / "delays.png", lags, delays)
    print(f"digest {hashlib.sha256(visibilities).hexdigest()}")


if __name__ == "__main__":
    main()
