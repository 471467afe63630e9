"""A loader's global batches as JAX arrays on a `NamedSharding`.

Row i of every array is slot i of the global batch. The sharding says which slots this process's
devices hold, and the process reads those: ranks and device ids play no part. Nothing is read into
JAX ahead of the loop and no collective is called, so the position is simply the loader's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from samerun._compat import JAX
from samerun._errors import check_int, show
from samerun._loader import step as local
from samerun._loader.loader import Loader, check_loader, check_one_size
from samerun._loader.output import map_columns, mark_columns, native_array
from samerun._order.seeds import Ids
from samerun._samples.batches import NotByRowError
from samerun._samples.types import Column

if TYPE_CHECKING:
    from jax import Array
    from jax.sharding import NamedSharding

__all__ = ["Step", "steps"]

jax = JAX.load("samerun.jax")


@dataclass(eq=False, kw_only=True)
class Step:
    """One whole step. Every process has the same, and its arrays have `global_batch_size` rows."""

    number: int
    """Counts from 0, across epochs."""
    epoch: int
    """The epoch that the step belongs to."""
    seed: np.uint32
    """For `jax.random.key`. Not a Python int, which `jax.jit` would refuse from 2**31 on."""
    size: int
    """The real rows planned for the global batch."""
    batch: Any = field(repr=False)
    """The loader's dicts and tuples, with a `jax.Array` for each column."""
    mask: Array = field(repr=False)
    """A `jax.Array` that is false on padding."""
    _ids: Callable[[], Array] = field(repr=False)

    @cached_property
    def ids(self) -> Array:
        """A `jax.Array` of each row's sample id. Ids from 2**31 on need `jax_enable_x64`."""
        return self._ids()


def steps(loader: Loader, sharding: NamedSharding, *, until: int | None = None) -> Iterator[Step]:
    """Yield the steps of `loader.steps(until)` as global arrays, and move the loader past each.

    Shapes never change: a short last batch is filled up, with repeats under `last_batch="pad"` and
    with zeros under `"keep"`. Without `jax_enable_x64`, 64-bit floats are rounded to 32 bits, and
    a value that 32 bits cannot hold is refused. So is a column of text or other objects.

    Args:
        loader: Its `world` is not used, so it may be made before `jax.distributed.initialize`.
        sharding: A `NamedSharding`, whose first axis is the rows. A column takes as many entries
            of its spec as it has axes. Changes where rows lie, and never which they are.
        until: The first step not to yield; by default, the end of this epoch.
    """
    JAX.check("samerun.jax", "jax:make_array_from_callback", "jax.sharding:NamedSharding.update")
    core = check_loader(loader)
    check_one_size(core, "samerun.jax")
    if until is not None:
        until = check_int("until", until, minimum=0)
    placer = _Placer(sharding, core.order.global_batch_size)
    if loader.world.world_size > 1 and jax.process_count() == 1:
        raise ValueError(
            f"The loader was made as {loader.world}, but JAX knows of no other process, so each "
            "would train alone on all the data. Call jax.distributed.initialize() first, or for "
            "separate runs pass the loader world=World(rank=0, world_size=1)."
        )

    def generate() -> Iterator[Step]:
        for share in core.cursor.step_pass_ahead(core.read_slots(placer.slots, until), until):
            step = placer.step(share)
            core.cursor.consume()
            yield step

    return generate()


class _Placer:
    """Turns the rows that this process has read into its shards of global arrays."""

    def __init__(self, sharding: NamedSharding, rows: int) -> None:
        if not isinstance(sharding, jax.sharding.NamedSharding):
            raise TypeError(
                f"sharding={show(sharding)} is not a NamedSharding. Pass one such as "
                "NamedSharding(mesh, PartitionSpec('data'))."
            )
        self._sharding, self._rows = sharding, rows
        self._types: dict[str, str] = {}
        by_row = self._sharding_for("The global batch", (rows,))
        is_local = np.zeros(rows, bool)
        for index in by_row.addressable_devices_indices_map((rows,)).values():
            is_local[index] = True
        if not is_local.any():
            raise ValueError(
                f"The mesh has no device of process {jax.process_index()}. Make it from "
                "jax.devices(), or read the loader only in the processes that it covers."
            )
        self.slots: Ids = np.flatnonzero(is_local)

    def step(self, share: local.Step) -> Step:
        array = partial(self._array, share.slots)
        try:
            marked = mark_columns(share.batch, len(share.ids), local.details_of(share).maker)
        except NotByRowError as error:
            raise ValueError(
                f"The batch cannot be sharded by row: {error}. Have collate and map_batches return "
                "arrays with one entry per row on axis 0, and compute the rest in JAX."
            ) from None
        return Step(
            number=share.number,
            epoch=share.epoch,
            seed=np.uint32(share.seed),
            size=share.size,
            batch=map_columns(array, marked, "batch"),
            mask=array("step.mask", share.mask),
            _ids=partial(array, "step.ids", share.ids),
        )

    def _array(self, slots: Ids, name: str, column: Column) -> Array:
        values = _narrowed(name, _numbers(name, column))
        shape = (self._rows, *values.shape[1:])
        kind = f"{values.dtype}{list(shape)}"
        if self._types.setdefault(name, kind) != kind:
            raise ValueError(
                f"{name} was {self._types[name]} and is now {kind}. Processes could disagree on "
                "it, and JAX would compile again. Give it one type, and pad it to a fixed length."
            )

        def shard(index: tuple[slice, ...]) -> NDArray[Any]:
            start, stop, _ = index[0].indices(self._rows)
            first, last = slots.searchsorted([start, stop])
            rows = values[first:last]
            if last - first < stop - start:
                rows = np.zeros((stop - start, *shape[1:]), values.dtype)
                rows[slots[first:last] - start] = values[first:last]
            return rows[:, *index[1:]]

        return jax.make_array_from_callback(shape, self._sharding_for(name, shape), shard)

    def _sharding_for(self, name: str, shape: tuple[int, ...]) -> NamedSharding:
        spec = tuple(self._sharding.spec)[: len(shape)]
        for axis, (length, names) in enumerate(zip(shape, spec, strict=False)):
            if not isinstance(names, tuple):
                names = () if names is None else (names,)
            parts = math.prod(self._sharding.mesh.shape[each] for each in names)
            if length % parts:
                what = "Pad it to" if axis else "Choose a global_batch_size that is"
                raise ValueError(
                    f"{name} has {length} entries on axis {axis}, which {self._sharding.spec} cuts "
                    f"into {parts} equal parts. {what} a multiple of {parts}, or change the mesh."
                )
        return self._sharding.update(spec=jax.sharding.PartitionSpec(*spec))


def _numbers(name: str, column: Column) -> NDArray[Any]:
    if isinstance(column, list):
        found = f"a list of values such as {show(column[0])}" if column else "a list"
    else:
        values = native_array(column, jax.numpy.bfloat16)
        is_number = jax.numpy.issubdtype(values.dtype, jax.numpy.number)
        if values.dtype.kind == "b" or (is_number and values.dtype.kind != "m"):
            return values
        found = f"an array of {values.dtype}"
    raise TypeError(
        f"{name} is {found}, and JAX holds only arrays of numbers. In map(), turn it into an array "
        "of a fixed shape or leave it out; for files, read(columns=...) leaves it out too."
    )


def _narrowed(name: str, values: NDArray[Any]) -> NDArray[Any]:
    """Convert to the dtype that JAX will use, and refuse values that would wrap or overflow."""
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if dtype == values.dtype:
        return values
    with np.errstate(over="ignore", under="ignore"):
        narrow: NDArray[Any] = values.astype(dtype)
    lost = narrow != values if dtype.kind in "iu" else np.isinf(narrow) & ~np.isinf(values)
    if lost.any():
        raise ValueError(
            f"{name} holds {values[lost][0]}, which does not fit the {dtype} that JAX makes of "
            f"{values.dtype}. Call jax.config.update('jax_enable_x64', True), or change the column "
            "in map()."
        )
    return narrow
