"""The block shuffle: an order that needs only a few blocks of the data at a time.

Each epoch concatenates the blocks in a new random order, the *line*, and splits the line into one
stretch for each *lane*, a group of neighbouring slots of the global batch. A lane reads its stretch
one *window* of whole blocks at a time, and shuffles inside the window. So a rank reads only its own
lanes' blocks, each during one part of the epoch, yet the order is the same for any number of ranks.

The line is stratified: neighbouring blocks go to different parts of the epoch, so the windows that
are open at any time are spread evenly over the data, even if the data is sorted.

Building an epoch costs O(blocks + lanes); any position then follows without the earlier ones.
"""

from __future__ import annotations

import hashlib
from functools import cached_property

import numpy as np

from samerun._order.permutation import Permutation, Words, mix64
from samerun._order.seeds import Ids, derive

# Without micro-batches, the boundary between two ranks' slots may fall in a lane, which both read.
# With this many lanes, 8 ranks fetch at most 7/32 more than the data for that reason.
_LANES = 32
# All lanes together have a third of the blocks open at a time, within these bounds.
_FEWEST_MIXED, _MOST_MIXED = 8, 64
_ROUNDS = 8


class Blocks:
    """How the data and the global batch are divided, in every epoch."""

    def __init__(self, boundaries: Ids, batch_size: int, micro_batch_size: int | None) -> None:
        self.boundaries = np.unique(boundaries)
        """Each block's first id, and then the length."""
        self.batch_size, self.micro_batch_size = batch_size, micro_batch_size
        used = min(batch_size, int(boundaries[-1]))
        if micro_batch_size is None:
            count = min(_LANES, used)
            edges = [used * lane // count for lane in range(count)]
            self.lineup = np.arange(count)
            """The lanes, in the order in which their stretches follow each other."""
        else:
            # A lane of several micro-batches would be spread over as many ranks.
            edges = list(range(0, used, micro_batch_size))
            # Lanes with adjacent stretches share a block. Micro-batches i and i + 8 go to the same
            # rank of 2, 4 or 8, so making those lanes adjacent has only one rank fetch the block.
            self.lineup = np.argsort(np.arange(len(edges)) % 8, kind="stable")
        self.edges = np.array([*edges, used], np.int64)
        """Each lane's first slot, and then the end of the last."""

    @cached_property
    def digest(self) -> str:
        return hashlib.blake2b(self.boundaries.astype("<i8").tobytes(), digest_size=8).hexdigest()


class BlockShuffle:
    """The order of one epoch.

    >>> order = BlockShuffle(Blocks(np.array([0, 3, 4, 9]), 2, None), seed=7, epoch=0)
    >>> sorted(order(np.arange(9)).tolist())
    [0, 1, 2, 3, 4, 5, 6, 7, 8]
    """

    def __init__(self, blocks: Blocks, *, seed: int, epoch: int) -> None:
        self._blocks, count = blocks, len(blocks.boundaries) - 1
        self._keys = np.frombuffer(derive("lanes", seed, epoch, size=8 * _ROUNDS + 8), "<u8")
        self._widths = np.diff(blocks.edges)
        steps, rest = divmod(int(blocks.boundaries[-1]), blocks.batch_size)
        rows = steps * self._widths + np.clip(rest - blocks.edges[:-1], 0, self._widths)
        stops = np.cumsum(rows[blocks.lineup])
        starts = stops - rows[blocks.lineup]
        # Every other lane runs backwards, so that two that share a block need it at the same time.
        in_lineup = np.argsort(blocks.lineup)
        self._directions = 1 - 2 * (in_lineup % 2)
        self._origins = np.where(self._directions > 0, starts[in_lineup], stops[in_lineup] - 1)
        mixed = min(max(-(-count // 3), _FEWEST_MIXED), _MOST_MIXED)
        # A lane reads one window in each phase, or part, of the epoch.
        phases = max(1, min((count + mixed // 2) // mixed, 2 * count // len(starts) + 2))
        sizes = np.diff(blocks.boundaries)
        self._line = _line_up(sizes, stops.tolist(), phases, int(self._keys[-1]))
        self._block_starts = np.cumsum([0, *sizes[self._line]], dtype=np.int64)
        self._windows = self._cut_windows(starts, stops, phases)

    def __call__(self, positions: Ids) -> Ids:
        """Return the sample ids at these positions."""
        offsets = self._line_offsets(positions.ravel())
        windows = self._windows.searchsorted(offsets, side="right") - 1
        starts = self._windows[windows]
        sizes = self._windows[windows + 1] - starts
        offsets = starts + _shuffle(offsets - starts, sizes, windows, self._keys)
        numbers = self._block_starts.searchsorted(offsets, side="right") - 1
        first_ids = self._blocks.boundaries[self._line[numbers]]
        ids: Ids = first_ids + offsets - self._block_starts[numbers]
        return ids.reshape(positions.shape)

    def blocks_in_use(self, positions: Ids) -> Ids:
        """Return the blocks of the windows that these positions take their samples from."""
        offsets = self._line_offsets(positions)
        windows = np.unique(self._windows.searchsorted(offsets, side="right") - 1)
        firsts = self._block_starts.searchsorted(self._windows[windows], side="right") - 1
        stops = self._block_starts.searchsorted(self._windows[windows + 1])
        parts = [self._line[first:stop] for first, stop in zip(firsts, stops, strict=True)]
        return np.unique(np.concatenate([self._line[:0], *parts]))

    def _line_offsets(self, positions: Ids) -> Ids:
        """Return how far along the line each position's lane has got."""
        steps, slots = np.divmod(positions, self._blocks.batch_size)
        lanes = self._blocks.edges.searchsorted(slots, side="right") - 1
        taken = steps * self._widths[lanes] + slots - self._blocks.edges[lanes]
        offsets: Ids = self._origins[lanes] + self._directions[lanes] * taken
        return offsets

    def _cut_windows(self, starts: Ids, stops: Ids, phases: int) -> Ids:
        """Cut each lane into `phases` near-equal windows, at the nearest ends of blocks."""
        whole, rest = np.divmod((stops - starts)[:, None], phases)
        ideal = starts[:, None] + whole * np.arange(phases) + rest * np.arange(phases) // phases
        after = self._block_starts.searchsorted(ideal, side="right")
        low = np.maximum(self._block_starts[after - 1], starts[:, None])
        high = np.minimum(self._block_starts[after], stops[:, None])
        return np.unique(np.append(np.where(ideal - low <= high - ideal, low, high), stops[-1]))


def _line_up(sizes: Ids, lane_stops: list[int], phases: int, seed: int) -> Ids:
    """Return the blocks in the order of the line.

    A lane's stretch has `phases` windows, which it reads in turn. Of every `phases` neighbours in
    the data, one block goes to a first window, one to a second, and so on.
    """
    count, length = len(sizes), lane_stops[-1]
    padded = -(-count // phases) * phases
    shuffled = Permutation(padded, seed=seed, epoch=0)(np.arange(padded))
    phase_of = shuffled.reshape(-1, phases).argsort(axis=1).ravel().tolist()
    waiting: list[list[int]] = [[] for _ in range(phases)]
    for block in Permutation(count, seed=seed, epoch=1)(np.arange(count)).tolist():
        waiting[phase_of[block]].append(block)
    rows, starts = sizes.tolist(), [0, *lane_stops]
    line, offset, lane = [], 0, 0
    for _ in range(count):
        middle = min(offset + length // count // 2, length - 1)
        while middle >= lane_stops[lane]:
            lane += 1
        phase = (middle - starts[lane]) * phases // (lane_stops[lane] - starts[lane])
        if lane % 2:  # Odd lanes run backwards.
            phase = phases - 1 - phase
        while not waiting[phase]:
            phase = (phase + 1) % phases
        line.append(waiting[phase].pop())
        offset += rows[line[-1]]
    return np.array(line, np.int64)


def _shuffle(values: Ids, sizes: Ids, tweaks: Ids, keys: Words) -> Ids:
    """Permute each value within `range(size)`, by a bijection that depends on its tweak.

    It is `Permutation`'s Feistel network, for many sizes at once.
    """
    limits = sizes.astype(np.uint64)
    # Half the bit length of size - 1, by comparisons: a logarithm would round.
    bits = (4 ** np.arange(32, dtype=np.uint64) * np.uint64(2)).searchsorted(limits)
    shifts = bits.astype(np.uint64)
    salts = mix64(tweaks.astype(np.uint64) + keys[-1])
    result = _encrypt(values.astype(np.uint64), limits, shifts, salts, keys)
    outside = np.flatnonzero(result >= limits)
    while len(outside):
        these = limits[outside], shifts[outside], salts[outside]
        result[outside] = _encrypt(result[outside], *these, keys)
        outside = outside[result[outside] >= these[0]]
    shuffled: Ids = result.view(np.int64)
    return shuffled


def _encrypt(values: Words, limits: Words, shifts: Words, salts: Words, keys: Words) -> Words:
    mask = (np.uint64(1) << shifts) - np.uint64(1)
    high_size, top = (limits + mask) >> shifts, np.uint64(32)
    high, low = values >> shifts, values & mask
    for number in range(0, _ROUNDS, 2):
        high += ((mix64((low + keys[number]) ^ salts) >> top) * high_size) >> top
        np.minimum(high, high - high_size, out=high)
        low ^= mix64((high + keys[number + 1]) ^ salts) & mask
    encrypted: Words = high << shifts | low
    return encrypted
