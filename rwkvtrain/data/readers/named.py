"""Named data sets, downloaded once into the cache."""

import hashlib
import http.client
import os
import shutil
import urllib.request
import zipfile
from collections.abc import Callable
from pathlib import Path

from rwkvtrain.base import console, files, hub
from rwkvtrain.base.errors import UserError, first_line

SPLITS = ("train", "valid", "test")
WIKITEXT_REPOSITORY = "Salesforce/wikitext"
WIKITEXT = {
    "wikitext-2": "wikitext-2-raw-v1",
    "wikitext-103": "wikitext-103-raw-v1",
    "wikitext-2-unk": "wikitext-2-v1",
    "wikitext-103-unk": "wikitext-103-v1",
}
NAMES = (*WIKITEXT, "enwik8")

_RAW_TEST = "173c87a53759e0201f33e0ccf978e510c2042d7f2cb78229d9a50d79b9e7dd08"
WIKITEXT_SHA256 = {
    ("wikitext-2", "train"): "6707892fa3788b5ab9ed78ab5ff37d9fe825f6011a2ad4fcd6a6d467f0e7da57",
    ("wikitext-2", "valid"): "4cd0f6876d07a413aa911261ff6d363c72d757d47f0fdd6015702014c89cb9c7",
    ("wikitext-2", "test"): _RAW_TEST,
    ("wikitext-103", "test"): _RAW_TEST,
}
ENWIK8_URL = "https://mattmahoney.net/dc/enwik8.zip"
ENWIK8_MD5 = "a1fa5ffddb56f4953e226637dabbb36a"
ENWIK8_BYTES = {"train": 90_000_000, "valid": 5_000_000, "test": 5_000_000}


def parse(entry: str, default_split: str) -> tuple[str, str] | None:
    """(name, split) if `entry` names a data set."""
    name, _, split = entry.lower().partition(":")
    name = name.removesuffix("-raw")
    if name not in NAMES:
        return None
    split = {"": default_split, "validation": "valid"}.get(split, split)
    if split not in SPLITS:
        raise UserError(f"{entry}: there is no such split. Use :train, :valid or :test.")
    return name, split


def fetch(name: str, split: str, cache: Path) -> Path:
    """The split as one text file."""
    home = cache / "datasets" / name
    if name == "enwik8":
        files.build_once(home / "splits", lambda draft: _build_enwik8(draft, home))
        return home / "splits" / split
    by_hand = home / f"wiki.{split}.{'tokens' if name.endswith('-unk') else 'raw'}"
    if by_hand.is_file():
        return by_hand
    files.build_once(home / split, lambda draft: _build_wikitext(draft, name, split, by_hand))
    return home / split / by_hand.name


def _build_wikitext(draft: Path, name: str, split: str, by_hand: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    shards = 2 if split == "train" and "103" in name else 1
    stem = "validation" if split == "valid" else split
    text_file, downloads = draft / by_hand.name, draft / "downloads"
    with text_file.open("wb") as text:
        for shard in range(shards):
            filename = f"{WIKITEXT[name]}/{stem}-{shard:05}-of-{shards:05}.parquet"
            origin = f"{WIKITEXT_REPOSITORY}/{filename}"
            try:
                table = hub.download_data(WIKITEXT_REPOSITORY, filename, downloads)
            except Exception as error:  # the client raises all kinds
                raise _failure(origin, first_line(error, 160), by_hand) from None
            try:
                with pyarrow.parquet.ParquetFile(table) as rows:
                    for batch in rows.iter_batches(4096, columns=["text"]):
                        # The Hub's copy has an empty row for each of the original's blank lines.
                        lines = batch.column("text").to_pylist()
                        text.write("".join(line or " \n" for line in lines).encode())
            except (pyarrow.ArrowException, KeyError) as error:
                raise _failure(origin, first_line(error), by_hand) from None
            shutil.rmtree(downloads)
    expected = WIKITEXT_SHA256.get((name, split))
    if expected and files.file_sha256(text_file) != expected:
        kept = text_file.replace(by_hand.with_name(f"{by_hand.name}.unverified"))
        raise UserError(
            f"The download of {name}:{split} does not have the official file's checksum. Try "
            f"again, or put the official file at {by_hand}. To use it anyway, pass "
            f"{console.quoted(kept)}."
        )


def _build_enwik8(draft: Path, home: Path) -> None:
    by_hand = home / "enwik8.zip"
    source = next((path for path in (home / "enwik8", by_hand) if path.is_file()), None)
    url = os.environ.get("RWKVTRAIN_ENWIK8_URL", ENWIK8_URL)
    origin = str(source or url)
    if source is None:
        _download(url, source := draft / by_hand.name, by_hand)
    try:
        if zipfile.is_zipfile(source):
            with zipfile.ZipFile(source) as archive, archive.open("enwik8") as member:
                md5 = _split_enwik8(member.read, draft)
        else:
            with source.open("rb") as whole:
                md5 = _split_enwik8(whole.read, draft)
    except (zipfile.BadZipFile, KeyError):
        md5 = ""
    if md5 != ENWIK8_MD5:
        raise _failure(origin, "it does not have enwik8's checksum", by_hand)
    (draft / by_hand.name).unlink(missing_ok=True)


def _split_enwik8(read: Callable[[int], bytes], folder: Path) -> str:
    md5 = hashlib.md5(usedforsecurity=False)
    for split, size in ENWIK8_BYTES.items():
        md5.update(data := read(size))
        (folder / split).write_bytes(data)
    md5.update(read(1))
    return md5.hexdigest()


def _download(url: str, target: Path, by_hand: Path) -> None:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise _failure(url, "HF_HUB_OFFLINE is set", by_hand)
    request = urllib.request.Request(url, headers={"User-Agent": "rwkvtrain"})
    try:
        with urllib.request.urlopen(request, timeout=60) as response, target.open("wb") as file:
            size = int(response.headers.get("Content-Length", 0))
            with console.progress(f"Downloading {url.rpartition('/')[2]}", size, "B") as advance:
                while block := response.read(1 << 18):
                    advance(file.write(block))
            if size and file.tell() != size:
                raise _failure(url, f"it broke off after {file.tell():,} bytes", by_hand)
    except (OSError, http.client.HTTPException) as error:
        raise _failure(url, first_line(error), by_hand) from None


def _failure(origin: str, reason: str, by_hand: Path) -> UserError:
    return UserError(
        f"Cannot use {origin}: {reason}. Try again, or get {by_hand.name} on another machine and "
        f"put it at {by_hand}."
    )
