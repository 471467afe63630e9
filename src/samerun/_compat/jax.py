"""Private names of JAX. Importing this module does not load JAX."""

from __future__ import annotations

import sys

from samerun._compat import JAX


def process_index_and_count() -> tuple[int, int] | None:
    """Return them if JAX has joined other processes.

    JAX's public functions would start a backend, after which `jax.distributed.initialize` fails.
    """
    if sys.modules.get("jax"):
        # In a release without these names, each process would take itself for the only one.
        names = "xla_bridge:backends_are_initialized", "distributed:global_state.client"
        JAX.require("World.detect()", *(f"jax._src.{name}" for name in names))
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge and bridge.backends_are_initialized() and bridge.process_count() > 1:
        return bridge.process_index(), bridge.process_count()
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state is None or state.client is None:
        return None
    return state.process_id, state.num_processes
