"""The private state of Hugging Face data sets and tokenizers. Neither library is imported."""

from __future__ import annotations

import json
from typing import Any

BACKEND_ATTRIBUTES = frozenset({"backend_tokenizer", "_tokenizer"})
"""The names by which code reaches a fast tokenizer's backend."""

_CLASSES = frozenset({("transformers", "PreTrainedTokenizerBase"), ("datasets", "Dataset")})
# What calling a tokenizer or loading a data set changes, without changing any result.
_INCIDENTAL = frozenset({"deprecation_warnings", "cache", "_fingerprint"})


def is_split_by_node(stream: object) -> bool:
    """Return whether an `IterableDataset` has been through `split_dataset_by_node`."""
    return bool(getattr(stream, "_distributed", None))


def lasting_state(value: object) -> tuple[dict[str, object], list[Any]] | None:
    """Return the attributes that use does not change, and a fast tokenizer's backend if any.

    For anything but a tokenizer or a `Dataset`, return None.
    """
    bases = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(value).__mro__}
    if not bases & _CLASSES:
        return None
    state = {key: each for key, each in sorted(vars(value).items()) if key not in _INCIDENTAL}
    if not hasattr(state.get("_tokenizer"), "to_str"):
        return state, []
    backend = state.pop("_tokenizer")
    # Every call sets these two from its arguments, and leaves them so.
    settings = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    state["backend"] = json.dumps(settings, sort_keys=True).encode()
    return state, [backend]
