"""Which files of a data set on the Hub data version 2 took. Its runs have to find them again."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from rwkvtrain.base import console, files, hub
from rwkvtrain.base.errors import UserError, first_line
from rwkvtrain.data.readers import walking
from rwkvtrain.data.readers.hub_sets import PREFIX, SPLIT_NAMES

_CARD, _DEFAULT = "README.md", "default"
_WORD = re.compile(rf"{PREFIX}(\w[\w.-]*/\w[\w.-]*)(?::([^:]*))?(?::([^:]+))?")
# In the order of preference, for a set that is published in several forms.
_FORMS = [
    re.compile(rf".*\.({ending})(\.(gz|zst|xz|bz2))?", re.IGNORECASE)
    for ending in ("parquet", "jsonl|ndjson", "json", "csv|tsv")
]

Splits = dict[str, list[str]]  # the files of each


@dataclass(frozen=True)
class _Request:
    word: str
    repository: str
    config: str
    split: str


def fetch(word: str, default_split: str, cache: Path) -> list[Path]:
    if not (parts := _WORD.fullmatch(word)):
        raise UserError(f"{word} names no data set. Write {PREFIX}OWNER/NAME[:CONFIG[:SPLIT]].")
    request = _Request(word, parts[1], config=parts[2] or "", split=parts[3] or default_split)
    home = cache / "datasets" / "hub" / request.repository
    folder = home / files.digest(request.config, request.split)
    files.build_once(folder, lambda draft: _download(request, draft))
    return [path for path in folder.rglob("*") if path.is_file()]


def _download(request: _Request, draft: Path) -> None:
    from huggingface_hub import HfApi, metadata_load

    with _explained(request):
        client = HfApi(endpoint=os.environ.get("HF_ENDPOINT") or None)
        names = client.list_repo_files(request.repository, repo_type="dataset")
        declared: list[dict[str, Any]] = []
        if _CARD in names:
            card = hub.download_data(request.repository, _CARD, draft)
            declared = (metadata_load(card) or {}).get("configs") or []
            card.unlink()
        configs = _as_declared(declared, names) or _by_file_names(names)
    chosen = _split_of(request, _config_of(request, configs))
    console.say(f"Downloading {console.count(len(chosen), 'file')} of {request.word}")
    with _explained(request):
        for name in chosen:
            hub.download_data(request.repository, name, draft)
    shutil.rmtree(draft / ".cache", ignore_errors=True)  # the client's own notes


def _as_declared(declared: list[dict[str, Any]], names: list[str]) -> dict[str, Splits]:
    """By the card's `configs`. One that is marked as the default is listed under that name too."""
    configs = {}
    for config in declared:
        folder = PurePosixPath(config.get("data_dir") or "")
        splits: Splits = {}
        for entry in _as_list(config.get("data_files")):
            entry = entry if isinstance(entry, dict) else {"split": "train", "path": entry}
            patterns = [str(folder / pattern) for pattern in _as_list(entry["path"])]
            found = [name for name in names if any(_matches(name, p) for p in patterns)]
            splits.setdefault(entry["split"], []).extend(filter(_may_be_data, found))
        inside = [name for name in names if PurePosixPath(name).is_relative_to(folder)]
        configs[str(config["config_name"])] = splits = splits or _splits_among(inside)
        if config.get("default"):
            configs[_DEFAULT] = splits
    return configs


def _by_file_names(names: list[str]) -> dict[str, Splits]:
    """Without a card to say so, folders that each have their own splits are the configs."""
    folders: dict[str, list[str]] = {}
    for name in filter(_has_a_form, names):
        top, separator, _ = name.partition("/")
        is_config = separator and _split_in(name) and not _split_in(top)
        folders.setdefault(top if is_config else _DEFAULT, []).append(name)
    only_strays = len(folders) > 1 and not any(map(_split_in, folders.get(_DEFAULT, [])))
    strays = folders.pop(_DEFAULT, []) if only_strays else []
    return {config: _splits_among(inside + strays) for config, inside in folders.items()}


def _splits_among(names: list[str]) -> Splits:
    """Files that name no split are all for training, unless others do name one."""
    names, splits = list(filter(_has_a_form, names)), Splits()
    unnamed = "other" if any(map(_split_in, names)) else "train"
    for name in names:
        splits.setdefault(_split_in(name) or unnamed, []).append(name)
    return {split: _in_best_form(found) for split, found in splits.items()}


def _split_in(name: str) -> str | None:
    words = set(re.split(r"[^a-z]+", name.lower()))
    return next((split for split, known in SPLIT_NAMES.items() if words & {*known}), None)


def _in_best_form(names: list[str]) -> list[str]:
    best = next(form for form in _FORMS if any(map(form.fullmatch, names)))
    return list(filter(best.fullmatch, names))


def _has_a_form(name: str) -> bool:
    return _may_be_data(name) and any(form.fullmatch(name) for form in _FORMS)


def _may_be_data(name: str) -> bool:
    parts = name.split("/")
    return not (any(map(walking.is_clutter, parts)) or walking.FileRules().is_no_data(parts[-1]))


def _matches(name: str, pattern: str) -> bool:
    if "**" in pattern:  # any number of folders, even none
        return fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _config_of(request: _Request, configs: dict[str, Splits]) -> Splits:
    if not configs:
        raise UserError(
            f"{request.repository} has no Parquet, JSON or CSV files, and a data set's own script "
            "is never run. Download the data, and pass its files."
        )
    if len(configs) == 1 and request.config in ("", _DEFAULT):
        return next(iter(configs.values()))
    if (name := request.config or _DEFAULT) not in configs:
        problem = f"has no config {name}" if request.config else "has several configs"
        raise UserError(
            f"{request.repository} {problem}. Name one of {', '.join(list(configs)[:20])}, as in "
            f"{PREFIX}{request.repository}:{next(iter(configs))}."
        )
    return configs[name]


def _split_of(request: _Request, splits: Splits) -> list[str]:
    synonyms = next((known for known in SPLIT_NAMES.values() if request.split in known), ())
    filled = {name: found for name, found in splits.items() if found}
    if not (name := next((n for n in (request.split, *synonyms) if n in filled), None)):
        raise UserError(
            f"{request.word} has no split {request.split}, only {', '.join(filled) or 'empty ones'}"
            f". Name one, as in {PREFIX}{request.repository}:{request.config}:SPLIT, or hold data "
            "out with --valid_fraction."
        )
    if left_out := [other for other in filled if other != name]:
        console.say(f"{request.word}: taking the split {name}, and not {', '.join(left_out)}")
    return filled[name]


@contextmanager
def _explained(request: _Request) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises all kinds
        raise UserError(
            f"The Hub did not supply {request.word} ({first_line(error, 160)}). Check the name; "
            "for a gated set run `hf auth login`. Without a network, download its files elsewhere "
            "and pass those."
        ) from None
