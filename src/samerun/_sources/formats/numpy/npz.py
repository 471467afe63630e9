"""NumPy's `.npz`: a zip archive of `.npy` files. Each array is a column.

Every wanted array is checked against the archive's checksum: a stored one at indexing, and a
deflated one as it is unpacked into the cache.
"""

from __future__ import annotations

import contextlib
import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from zipfile import BadZipFile, ZipFile, ZipInfo

import pyarrow as pa

from samerun._errors import show
from samerun._sources.files.format import BadRecordError, Index, Indexing
from samerun._sources.formats.numpy.npy import ArrayFormat, StoredArray, index_of
from samerun._sources.npy_header import read_header
from samerun._storage.cache.store import Write
from samerun._storage.content import CHUNK_BYTES, Content
from samerun._storage.file import ReadError

_LOCAL_HEADER = struct.Struct("<26xHH")  # up to the lengths of the name and the extra field
_DAMAGE = (BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError, struct.error)


class Npz(ArrayFormat):
    name = "npz"
    indexes_wanted_columns = True

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        name = head[_LOCAL_HEADER.size :][: int.from_bytes(head[26:28], "little")]
        return head.startswith(b"PK\x03\x04") and name.endswith(b".npy")

    def index(self, file: Indexing) -> Index:
        try:
            with _opened(file.content, "is damaged, cut off or not an .npz archive") as archive:
                return self._index(archive, file)
        except BadRecordError as error:
            raise ValueError(f"{file.location} {error}. Copy it again, or pass format=.") from None

    def inflate(self, content: Content, name: str, write: Write) -> None:
        with _opened(content, f"its array {show(name)} is damaged") as archive:
            info, size = _members(archive)[name], 0
            with archive.open(info) as member:
                while chunk := member.read(CHUNK_BYTES):
                    write(chunk)
                    size += len(chunk)
            if size != info.file_size:
                raise BadZipFile("it is shorter than the archive says")

    def _index(self, archive: ZipFile, file: Indexing) -> Index:
        members = _members(archive)
        names = [name for name in members if self.options.wants(name)]
        if archive.filelist and not members:
            raise ValueError(f"{file.location} is a zip archive without NumPy arrays. Unpack it.")
        if members and not names:
            raise ValueError(
                f"{file.location} has none of the arrays that columns= names. Choose from "
                f"{', '.join(map(repr, list(members)[:100]))}."
            )
        file.check_expanded(file.location, sum(members[name].file_size for name in names))
        wanted = {}
        for name in names:
            wanted[name] = array = self._located(archive, members[name], file)
            what = self.name_array(name, file.location)
            self.check(array.header, members[name].file_size, what, file)
        lengths = {name: array.header.shape[0] for name, array in wanted.items()}
        if len(set(lengths.values())) > 1:
            shown = [f"{show(name)} has {rows:,}" for name, rows in lengths.items()]
            same = [name for name in names if lengths[name] == lengths[names[0]]]
            more = ", ..." if len(shown) > 50 else ""
            raise ValueError(
                f"The arrays of {file.location} have different lengths, so they are not columns of "
                f"one table: {', '.join(shown[:50])}{more}. Name arrays of one length with "
                f"columns=, such as {show(same)}."
            )
        if not wanted:
            return Index(pa.schema([]), [])
        alike = list(wanted.values())
        for name in members.keys() - wanted.keys():
            with contextlib.suppress(ValueError, *_DAMAGE):  # An unwanted array may be damaged.
                other = self._located(archive, members[name], file)
                if other.header.shape[:1] == [lengths[names[0]]]:
                    alike.append(other)
        checked = {n: _checked(array, members[n], file.content) for n, array in wanted.items()}
        return index_of(checked, members, alike)

    def _located(self, archive: ZipFile, info: ZipInfo, file: Indexing) -> StoredArray:
        what = self.name_array(info.filename.removesuffix(".npy"), file.location)
        # For other compression methods, zipfile does not limit how much one read expands to.
        is_known = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if not is_known or info.flag_bits & 1:
            raise ValueError(
                f"{what} is encrypted, or compressed in a way that NumPy does not write. Save it "
                "again with numpy.savez or numpy.savez_compressed."
            )
        if not 0 <= info.header_offset < file.content.size:
            raise BadZipFile("a member lies outside it")
        with archive.open(info) as member:
            if info.compress_type == zipfile.ZIP_DEFLATED:
                return StoredArray(read_header(member.read, what), None)
        stream = file.content.open()
        stream.seek(info.header_offset)
        start = stream.seek(sum(_LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
        if info.compress_size != info.file_size or start + info.file_size > file.content.size:
            raise BadZipFile("a member runs past its end")
        return StoredArray(read_header(stream.read, what), start)


@contextlib.contextmanager
def _opened(content: Content, damage: str) -> Iterator[ZipFile]:
    """Open an archive. Damage found on opening or inside the `with` raises `BadRecordError`."""
    try:
        with ZipFile(io.BufferedReader(content.open(), 1 << 16)) as archive:
            yield archive
    except (*_DAMAGE, OverflowError) as error:
        if isinstance(error.__context__, ReadError):  # zipfile takes it for a bad archive.
            raise error.__context__ from None
        raise BadRecordError(f"{damage} ({str(error) or 'it ends too soon'})") from None


def _members(archive: ZipFile) -> dict[str, ZipInfo]:
    infos = [info for info in archive.infolist() if info.filename.endswith(".npy")]
    infos = [info for info in infos if not info.filename.startswith("__MACOSX/")]
    members = {info.filename.removesuffix(".npy"): info for info in infos}
    if len(members) < len(infos):
        raise BadZipFile("two arrays have the same name")
    return members


def _checked(array: StoredArray, info: ZipInfo, content: Content) -> StoredArray:
    if array.start is None:
        return array
    checksum, stop = 0, array.start + info.file_size
    for at in range(array.start, stop, CHUNK_BYTES):
        checksum = zlib.crc32(content.view(at, min(at + CHUNK_BYTES, stop)), checksum)
    damage = f"its array {show(info.filename.removesuffix('.npy'))} does not match its checksum"
    return array if checksum == info.CRC else array._replace(damage=damage)
