"""Reading a token file's dtype and header size from what other tools wrote in or beside the file.

The tools are llm.c, litgpt, Megatron, fairseq, datatrove and nanoGPT. A `TokenClaim` is what such a
tool's header or index states. `doubt_about` uses weaker evidence, and only leads to a warning.
"""

from __future__ import annotations

import json
import os
import pickletools
import re
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

HEAD_BYTES = 4096

_LLM_C_BYTES = 1024
# llm.c's magic numbers are dates. Some forks use the first one for 4-byte tokens too.
_LLM_C_WIDTHS = {20240520: (2, 4), 20240801: (4,)}
_LLM_C_DATES = range(20240000, 21000000)
_LITGPT = struct.Struct("<7sQBQ")  # "LITPKDS", version, type, count
# Megatron's and fairseq's codes, which litgpt took over. 6 and 7 are floats.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_TYPE_CODE_AT = {b"MMIDIDX\0": 17, b"TNTIDX\0\0": 16}
_DATATROVE = re.compile(rb"[^\n]*\|([1248])\r?\n")  # the tokenizer, and the bytes of a token
_FOLDER_METADATA = ("meta.pkl", "meta.json", "metadata.json")
_MOST_METADATA_BYTES = 16 << 20


class TokenClaim(NamedTuple):
    by: str
    """The header or file that states this, as error messages name it."""
    dtype: np.dtype[Any] | None
    header: int = 0
    flaw: str | None = None
    """Why the file cannot be tokens as claimed, if it cannot."""


def claim_for(path: Path, head: bytes, size: int) -> TokenClaim | None:
    """Return what a header or an index file states about a file that starts with `head`."""
    in_header = _llm_c(head, size) or _litgpt(head, size) or _safetensors(head, size)
    return in_header or _megatron(path) or _datatrove(path)


def is_companion(path: Path) -> bool:
    """Return whether a file describes the token files beside it."""
    if path.name in _FOLDER_METADATA:
        return bool(_metadata(path))
    if path.suffix == ".idx":
        return _first_bytes(path, 8) in _TYPE_CODE_AT
    return path.name.endswith((".ds.index", ".ds.loss", ".ds.metadata"))


def doubt_about(path: Path, first: bytes, dtype: np.dtype[Any]) -> str | None:
    """Return why a file whose tokens start with the bytes `first` may not hold `dtype`."""
    tokens = np.frombuffer(first, dtype, len(first) // dtype.itemsize)
    for name in (f"{path.name}.json", f"{path.stem}.json", *_FOLDER_METADATA):
        metadata = _metadata(path.with_name(name))
        stated, vocabulary = metadata.get("dtype"), metadata.get("vocab_size")
        bits = re.search(r"int(8|16|32|64)\b", str(stated))
        if bits and int(bits[1]) != 8 * dtype.itemsize:
            return f"{name} beside it says {stated}"
        if isinstance(vocabulary, int) and not bits:
            if vocabulary > 256**dtype.itemsize:
                return f"{name} beside it gives a vocabulary of {vocabulary:,}, too many for that"
            # A few may be special tokens, which some tokenizers do not count.
            if 2 * np.count_nonzero(tokens >= vocabulary) > len(tokens):
                return f"most of its tokens are past the vocabulary of {vocabulary:,} in {name}"
    # If the tokens are twice as wide, every second value is an upper half, and so nearly zero.
    low, high = tokens[::2], tokens[1::2]
    if dtype.itemsize > 1 and len(set(low.tolist())) >= 32 and set(high.tolist()) <= {0, 1, 2, 3}:
        return "every second token is next to 0, as when the tokens are twice as wide"
    if dtype.itemsize > 2 and len(tokens) >= 128:
        # The low halves of real ids this large span their range. Those of paired tokens do not.
        limit = 16**dtype.itemsize
        high, low = np.divmod(tokens, limit)
        if len(set(high.tolist())) >= 32 and low.max() < 0.85 * limit:
            return f"its ids reach {tokens.max():,}, as when the tokens are half as wide"
    return None


def _llm_c(head: bytes, size: int) -> TokenClaim | None:
    if len(head) < _LLM_C_BYTES:
        return None
    magic, _, count = struct.unpack_from("<3i", head)
    # Tokens can begin like a magic number, but not go on with so many zeros.
    if magic not in _LLM_C_DATES or any(head[_LLM_C_BYTES // 2 : _LLM_C_BYTES]):
        return None
    by, stored = "its llm.c header", size - _LLM_C_BYTES
    if not count and not stored:
        return TokenClaim(by, None, _LLM_C_BYTES)
    for width in _LLM_C_WIDTHS.get(magic, (2, 4)):
        if count * width == stored:
            return TokenClaim(by, np.dtype(f"<u{width}"), _LLM_C_BYTES)
    return TokenClaim(by, None, _LLM_C_BYTES, _miscount(count, stored))


def _litgpt(head: bytes, size: int) -> TokenClaim | None:
    if not head.startswith(b"LITPKDS") or len(head) < _LITGPT.size:
        return None
    _, _, code, count = _LITGPT.unpack_from(head)
    claim, stored = _claim_from_code("its litgpt header", code, _LITGPT.size), size - _LITGPT.size
    if claim.dtype is not None and count * claim.dtype.itemsize != stored:
        return claim._replace(flaw=_miscount(count, stored))
    return claim


def _safetensors(head: bytes, size: int) -> TokenClaim | None:
    header = 8 + int.from_bytes(head[:8], "little")
    if head[8:10] != b'{"' or header > size:
        return None
    return TokenClaim("its safetensors header", None, header, "lists tensors")


def _megatron(path: Path) -> TokenClaim | None:
    index = path.with_suffix(".idx")
    start = _first_bytes(index, 32) if path.suffix == ".bin" else b""
    at = _TYPE_CODE_AT.get(start[:8])
    return _claim_from_code(index.name, start[at], 0) if at and at < len(start) else None


def _datatrove(path: Path) -> TokenClaim | None:
    name = f"{path.name}.metadata"
    match = _DATATROVE.match(_first_bytes(path.with_name(name), HEAD_BYTES))
    return TokenClaim(name, np.dtype(f"<u{int(match[1])}")) if match else None


def _claim_from_code(by: str, code: int, header: int) -> TokenClaim:
    if code in _TYPES:
        return TokenClaim(by, np.dtype(_TYPES[code]), header)
    return TokenClaim(by, None, header, f"gives the type code {code}, which is not an integer's")


def _miscount(count: int, stored: int) -> str:
    return f"counts {count:,} tokens, which does not fit the {stored:,} bytes after it"


def _first_bytes(path: Path, size: int) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(size)


def _metadata(path: Path) -> dict[str, object]:
    """Return the `dtype` and the `vocab_size` that a small JSON file or a pickle gives."""
    data = _first_bytes(path, _MOST_METADATA_BYTES)
    try:
        if path.suffix == ".pkl":
            # Listing a pickle's instructions runs none of them. A key is followed by its value.
            listed = pickletools.genops(data)
            values = (v for op, v, _ in listed if v is not None and "PUT" not in op.name)
            found = dict(pairwise(values))
        else:
            found = json.loads(data)
        return {key: found[key] for key in ("dtype", "vocab_size") if key in found}
    except (ValueError, TypeError, RecursionError):
        return {}
