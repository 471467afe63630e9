"""`image_columns=`: another source's columns of encoded images, decoded."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from samerun._errors import show
from samerun._order.seeds import Ids
from samerun._samples.types import Sample
from samerun._sources.base import ColumnSpec, ColumnTypes, Outline
from samerun._sources.files.columns import Gathered, to_values
from samerun._sources.files.format import BadRecordError
from samerun._sources.files.options import Options
from samerun._sources.files.schema import LABEL, describe, is_list
from samerun._sources.files.source import FileSource, FileSourceWrapper
from samerun._sources.formats.images.pixels import ImageDecoder, image_field
from samerun._storage.threads import map_in_threads

_Encoded = bytes | dict[str, Any] | list["_Encoded"] | None
"""An image's bytes, Hugging Face's struct of `bytes` and `path`, or a list of either."""


class WithImages(FileSourceWrapper):
    """`inner` must have the wanted columns, with their nulls not yet filled."""

    def __init__(self, inner: FileSource, options: Options) -> None:
        super().__init__(inner)
        self._decoder = ImageDecoder(options)
        fields = {field.name: field for field in inner.fields}
        self._encoded = [fields[name] for name in _to_decode(fields, options.image_columns or ())]
        for field in self._encoded:
            fields[field.name] = image_field(field.name).with_nullable(field.nullable)
        self.set_columns(list(fields.values()), list(fields), options)
        self._decoder.check_installed()

    def gather(self, ids: Ids) -> Mapping[str, Gathered]:
        columns, reasons = dict(self._inner.gather(ids)), {}
        for field in self._encoded:
            values = to_values(columns[field.name], field)
            threads = self._decoder.threads(list(map(_size, values)))
            columns[field.name] = map_in_threads(self._image_or_error, values, threads)
            for sample_id, image in zip(ids.tolist(), columns[field.name], strict=True):
                if isinstance(image, BadRecordError):
                    reasons[sample_id] = f"in its column {show(field.name)}, {image}"
        if reasons:
            raise self.undecodable(reasons)
        return columns

    def _image_or_error(self, value: _Encoded) -> Sample:
        try:
            return self._image(value)
        except BadRecordError as error:
            return error

    def _image(self, value: _Encoded) -> Sample:
        if isinstance(value, list):
            return list(map(self._image, value))
        if not isinstance(value, dict):
            return None if value is None else self._decoder.decode(value)
        if value["bytes"] is None and value.get("path"):
            raise BadRecordError(
                f"the image is not stored, only its path {show(value['path'])}. Leave the column "
                "out of image_columns=, and open the file in map()"
            )
        return self._image(value["bytes"])

    def narrowed(self, names: Sequence[str]) -> FileSource:
        return WithImages(self._inner.narrowed(names), self._options.narrowed(names))

    def column_specs(self) -> dict[str, ColumnSpec]:
        inner = self._inner.column_specs()  # The fields of an .npz do not give their specs.
        specs = {name: spec or inner[name] for name, spec in super().column_specs().items()}
        return specs | {field.name: None for field in self._encoded}

    def version(self) -> object:
        return self._inner.version(), self._options.version()

    def earlier(self, low: int, high: int) -> Iterator[Outline]:
        for old in self._inner.earlier(low, high):
            types = functools.partial(self._types_over, old)
            yield Outline(old.length, old.fingerprint, old.boundaries, types)

    def _types_over(self, old: Outline) -> ColumnTypes:
        """Return an earlier source's types, with ours for the columns that have not changed."""
        inner, ours = self._inner.column_types(), self.column_types()
        types = old.column_types() or {}
        return {name: ours[name] if inner.get(name) == was else was for name, was in types.items()}


def _to_decode(fields: Mapping[str, pa.Field], names: Sequence[str]) -> Iterator[str]:
    for name in names:
        if name not in fields:
            raise ValueError(
                f"image_columns= names {show(name)}, which is not a column that is read. Choose "
                f"from {', '.join(map(repr, list(fields)[:100])) or 'a format that has columns'}."
            )
        label = (fields[name].metadata or {}).get(LABEL)
        if label == b"image":
            continue  # Its format decodes it.
        if label != b"bytes" and (label or not _holds_bytes(fields[name].type)):
            raise ValueError(
                f"image_columns= names {show(name)}, which holds {describe(fields[name])}. Name a "
                "column of bytes or of {bytes, path} structs, or decode this one in map()."
            )
        yield name


def _holds_bytes(kind: pa.DataType) -> bool:
    if is_list(kind):
        return _holds_bytes(kind.value_type)
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind["bytes"].type
    return bool(pa.types.is_large_binary(kind) or pa.types.is_null(kind))


def _size(value: _Encoded) -> int:
    if isinstance(value, list):
        return sum(map(_size, value))
    return len((value["bytes"] if isinstance(value, dict) else value) or b"")
