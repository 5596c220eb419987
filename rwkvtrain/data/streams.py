"""Open sources as bytes, through compression and archives, and decode them a block at a time."""

import bz2
import codecs
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from rwkvtrain import files
from rwkvtrain.data.sources import Source, format_of, is_clutter, sort_key
from rwkvtrain.errors import UserError, first_line

BLOCK = 1 << 20


@dataclass(frozen=True)
class Stream:
    name: str
    format: str
    encoding: str | None
    data: IO[bytes]


class _CountedFile(io.FileIO):
    def __init__(self, path: Path, advance: Callable[[int], object]) -> None:
        super().__init__(path)
        self._advance = advance

    def readinto(self, buffer: Any) -> int:
        self._advance(size := super().readinto(buffer))
        return size


def open_streams(source: Source, advance: Callable[[int], object]) -> Iterator[Stream]:
    """The file, or each file in its archive. `advance` hears of every byte read from disk."""
    name = str(source.path)
    with io.BufferedReader(_CountedFile(source.path, advance)) as file:
        if source.format != "zip":
            yield Stream(name, source.format, source.encoding, _decompressed(file))
            return
        with damage_reported(name), zipfile.ZipFile(file) as archive:
            for member in _members(archive):
                inner = f"{name}/{member.filename}"
                if format_of(inner) in ("zip", "npy") or member.flag_bits & 1:
                    raise UserError(f"{inner} cannot be read inside the archive. Unpack it first.")
                with archive.open(member) as data:
                    yield Stream(inner, format_of(inner), source.encoding, _decompressed(data))


def formats_inside(source: Source) -> list[str]:
    if source.format != "zip":
        return [source.format]
    with damage_reported(str(source.path)), zipfile.ZipFile(source.path) as archive:
        return [format_of(member.filename) for member in _members(archive)]


@contextmanager
def damage_reported(name: str) -> Iterator[None]:
    broken = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
    try:
        yield
    except (*broken, NotImplementedError) as error:
        raise UserError(
            f"{name} is damaged or cut short ({first_line(error)}). Copy or download it again."
        ) from None


def read_text(stream: Stream) -> Iterator[str]:
    """Blocks of text, without a BOM and with LF for CRLF.

    With the `raw` encoding nothing is changed: bytes that are not UTF-8 travel as the lone
    surrogates of Python's `surrogateescape`.
    """
    blocks = _decoded(stream)
    if stream.encoding == "raw":
        yield from filter(None, blocks)
        return
    held, first = "", True
    for text in filter(None, blocks):
        text = held + (text.removeprefix("\ufeff") if first else text)
        text, held, first = text.removesuffix("\r"), "\r" * text.endswith("\r"), False
        if text:
            yield text.replace("\r\n", "\n")
    if held:
        yield held


def _decoded(stream: Stream) -> Iterator[str]:
    def read(size: int) -> bytes:
        with damage_reported(stream.name):
            return stream.data.read(size)

    block = read(max(BLOCK, 4))
    raw = stream.encoding == "raw"
    encoding = "utf-8" if raw else files.marked_encoding(block) or stream.encoding or "utf-8"
    if not raw and not encoding.startswith(("utf-16", "utf-32")):
        _refuse_binary(stream.name, block)
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape" if raw else "strict")
    position = 0
    while True:
        position += len(block)
        try:
            yield decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            offset = position - len(error.object) + error.start
            around = error.object[max(0, error.start - 2000) : error.start + 60_000]
            raise UserError(
                f"{stream.name} is not valid {encoding} at byte {offset}. {_suggest(around)}"
            ) from None
        except UnicodeError:
            raise UserError(f"{stream.name} has no BOM. Use --encoding {encoding}-le.") from None
        if not block:
            return
        block = read(BLOCK)


def _refuse_binary(name: str, head: bytes) -> None:
    sample = head[:4096]
    if (zeros := sample.count(0)) * 50 <= len(sample) or zeros < 2:
        return
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if min(even, odd) * 10 < max(even, odd):
        cure = f"If it is UTF-16, use --encoding utf-16-{'le' if odd > even else 'be'}"
    else:
        cure = "Unpack or convert it, or choose the text files with a glob such as '*.txt'"
    raise UserError(
        f"{name} is not text: it is full of zero bytes, from byte {sample.index(0)}. {cure}. "
        "Token ids in a .bin need their .idx; --encoding raw takes any bytes as they are."
    )


def _suggest(sample: bytes) -> str:
    import chardet

    guess = (chardet.detect(sample)["encoding"] or "").lower()
    if guess in ("", "ascii", "utf-8"):
        return "Mend that spot, or name its encoding (--encoding cp1252), or use --encoding raw."
    return f"Try --encoding {guess} (a guess), or --encoding raw to keep the bytes as they are."


def _members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not any(map(is_clutter, PurePosixPath(member.filename).parts))
    ]
    return sorted(members, key=lambda member: sort_key(member.filename))


def _decompressed(file: Any) -> IO[bytes]:
    # By content: browsers unpack some downloads and keep the extension.
    magic = file.peek(10)
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=file))
    if magic.startswith(b"\xfd7zXZ\x00"):
        return lzma.LZMAFile(file)
    if magic.startswith(b"BZh") and magic[4:10] == b"1AY&SY":
        return bz2.BZ2File(file)
    if magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):  # the second: from pzstd
        import pyarrow

        return pyarrow.CompressedInputStream(file, "zstd")
    return file
