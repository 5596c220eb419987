"""Turn what the user typed into a sorted list of files, each with its format."""

import glob
import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from rwkvtrain import console
from rwkvtrain.config import Settings
from rwkvtrain.data import named
from rwkvtrain.errors import UserError, did_you_mean

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
_FORMATS = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv",
    ".parquet": "parquet", ".npy": "npy", ".zip": "zip",
}  # fmt: skip
_CLUTTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class Source:
    path: Path  # for a Megatron pair, the .bin
    format: str
    encoding: str | None = None
    index: Path | None = None  # the pair's .idx
    # An empty file is a mistake if it was named, and just skipped inside a folder.
    named_directly: bool = field(default=True, compare=False)

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path, self.index) if self.index else (self.path,)


def format_of(name: str) -> str:
    path = PurePath(name.lower())
    if path.suffix in _COMPRESSED:
        path = path.with_suffix("")
    return _FORMATS.get(path.suffix, "text")


def is_clutter(name: str) -> bool:
    """Hidden files, and what file managers and office programs leave beside the data."""
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def sort_key(name: str) -> list[str]:
    """By code point, so the order is the same in every locale and on every file system."""
    text = os.fsencode(name).decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", text).split("/")


def expand(words: Sequence[str], settings: Settings, split: str) -> list[Source]:
    """Sorted by path, whatever order they were given in. A file named twice counts once."""
    found: dict[Path, Source] = {}
    for word in words:
        for source in _expand_one(word, settings, split):
            found.setdefault(source.path.absolute(), source)
    return [found[path] for path in sorted(found, key=lambda path: sort_key(str(path)))]


def _expand_one(word: str, settings: Settings, split: str) -> list[Source]:
    path = Path(word).expanduser()
    # A folder with a set's name may hold all its splits, so only a file hides the name.
    if not path.is_file() and (chosen := named.parse(word, split)):
        encoding = "raw" if chosen[0] == "enwik8" else None
        return [Source(named.fetch(*chosen, settings.cache), "text", encoding)]
    if not path.is_dir() and (pair := _pair(path)):
        return [pair]
    if path.is_file():
        if path.suffix.lower() == ".idx":
            raise UserError(f"{path} has no .bin beside it. A Megatron data set needs both files.")
        return [Source(path, format_of(path.name), settings.encoding)]
    if path.exists() and not path.is_dir():
        raise UserError(f"{word} is not a regular file. Save its contents to one, and pass that.")
    matches = [path] if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    ours = {settings.cache.resolve(), Path(settings.proj_dir).expanduser().resolve()}
    sources = [source for match in matches for source in _collect(match, settings, ours)]
    if sources:
        return sources
    if path.is_dir():
        raise UserError(f"The folder {word} holds no data files. Check the path.")
    for half, other in ((".bin", ".idx"), (".idx", ".bin")):
        if Path(f"{path}{half}").exists():
            raise UserError(f"{path}{half} has no {other} beside it. A Megatron set needs both.")
    nearby = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = did_you_mean(str(path), [*nearby[:5000], *named.NAMES])
    raise UserError(
        f"No file, folder or named data set matches {word}.{hint or ' Check the path.'}"
    )


def _collect(path: Path, settings: Settings, skipped: set[Path]) -> Iterator[Source]:
    if not path.is_dir():
        yield _pair(path) or Source(path, format_of(path.name), settings.encoding, None, False)
        return
    children = [child for child in path.iterdir() if not is_clutter(child.name)]
    inner = [child for child in children if child.is_dir()]
    plain = [child for child in children if child.is_file() or not child.exists()]
    indexes = [child for child in plain if child.suffix.lower() == ".idx"]
    if pairs := [pair for index in indexes if (pair := _pair(index))]:
        # Beside Megatron pairs lie their tokenizer and their source text, not more data.
        if len(plain) > 2 * len(pairs):
            console.say(f"In {path}, only the .bin/.idx pairs are read.")
        yield from pairs
        plain = []
    skipped = skipped | {path.resolve()}  # a link back to a parent would never end
    for child in (*plain, *(folder for folder in inner if folder.resolve() not in skipped)):
        yield from _collect(child, settings, skipped)


def _pair(path: Path) -> Source | None:
    if path.suffix.lower() in (".bin", ".idx"):
        path = path.with_suffix("")
    elif path.is_file():
        return None
    for data, index in ((".bin", ".idx"), (".BIN", ".IDX")):
        if Path(f"{path}{data}").is_file() and Path(f"{path}{index}").is_file():
            return Source(Path(f"{path}{data}"), "binidx", index=Path(f"{path}{index}"))
    return None
