"""Find a tokenizer by name, path or Hub id, or in one of our own folders."""

import json
from pathlib import Path
from typing import Any

from rwkvtrain import files, hub
from rwkvtrain.data.tokenizers import (
    ByteTokenizer,
    CharTokenizer,
    HuggingFaceTokenizer,
    Tokenizer,
    WorldTokenizer,
)
from rwkvtrain.errors import UserError, did_you_mean, first_line

LEARNED = {"char": CharTokenizer.kind, "bpe": HuggingFaceTokenizer.kind}
NAMES = ("bytes", "neox", "world", *LEARNED)
NEOX_REPOSITORY = "EleutherAI/pythia-70m"
BY_VOCAB_SIZE = {256: "bytes", 50277: "neox", 50304: "neox", 65536: "world"}
_KIND_FILE = "tokenizer_kind.json"
_FORMAT = 1
_LARGEST_FILE = 256 << 20
_HUB_FILES = ("tokenizer_config.json", "chat_template.jinja")


def load(name: str) -> Tokenizer:
    """Any tokenizer but those that are learned from the data."""
    path = Path(name).expanduser()
    if name.lower() == "bytes":
        return ByteTokenizer()
    if name.lower() == "world" or path.name == "rwkv_vocab_v20230424.txt":
        return WorldTokenizer()
    if name.lower() == "neox":
        return _from_hub(NEOX_REPOSITORY, extras=())
    if path.is_dir():
        return saved_in(path) or _from_folder(path)
    if path.is_file():
        return _from_file(path)
    hint = "" if "/" in name else did_you_mean(name, NAMES)
    if not hint and hub.split_id(name):
        return _from_hub(name)
    raise UserError(f"--tokenizer {name}: no such file or tokenizer.{hint or ' Check the path.'}")


def save(tokenizer: Tokenizer, folder: Path) -> None:
    tokenizer.save(folder)
    files.write_json(folder / _KIND_FILE, {"format": _FORMAT, "kind": tokenizer.kind})


def saved_in(folder: Path) -> Tokenizer | None:
    """The tokenizer that `save` put there, if it did."""
    if not (folder / _KIND_FILE).is_file():
        return None
    kind = files.read_versioned_json(folder / _KIND_FILE, _FORMAT)["kind"]
    return load(kind) if kind in ("bytes", "world") else _from_folder(folder)


def _from_hub(repository: str, extras: tuple[str, ...] = _HUB_FILES) -> Tokenizer:
    if not (path := hub.download(repository, "tokenizer.json", "--tokenizer")):
        return _converted(repository)
    for name in extras:
        hub.download(repository, name, "--tokenizer")
    return _from_file(path)


def _from_folder(folder: Path) -> Tokenizer:
    if (folder / "tokenizer.json").is_file():
        return _from_file(folder / "tokenizer.json")
    if (folder / "tokenizer_config.json").is_file():
        return _converted(str(folder))
    for pattern in ("*tokenizer.json", "*vocab.json"):
        if len(found := list(folder.glob(pattern))) == 1:
            return _from_file(found[0])
    raise UserError(f"{folder} holds no tokenizer.json or vocab.json. Name the tokenizer's file.")


def _from_file(path: Path) -> Tokenizer:
    text = files.read_small_text(path, _LARGEST_FILE)
    try:
        content = json.loads(text)
        merges = path.with_name(path.name.replace("vocab.json", "merges.txt"))
        if isinstance(content.get("model"), dict):
            return HuggingFaceTokenizer(text, _config_beside(path))
        if merges != path and merges.is_file():
            return HuggingFaceTokenizer(_byte_level_bpe(content, merges), _config_beside(path))
        if all(isinstance(index, int) for index in content.values()):
            content = {str(index): character for character, index in content.items()}
        return CharTokenizer([content[str(index)] for index in range(max(1, len(content)))])
    except UserError:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise UserError(
            f"{path} is no tokenizer ({first_line(error, 120)}). Pass a tokenizer.json, a "
            "vocab.json with its merges.txt beside it, or SpikeGPT's vocab.json of characters."
        ) from None


def _config_beside(path: Path) -> dict[str, Any]:
    if path.name not in ("tokenizer.json", "vocab.json"):
        return {}
    config_file, template = (path.with_name(name) for name in _HUB_FILES)
    config = {}
    if config_file.is_file():
        config = json.loads(files.read_small_text(config_file, _LARGEST_FILE))
    if template.is_file():
        config["chat_template"] = files.read_small_text(template)
    return config


def _byte_level_bpe(vocabulary: dict[str, int], merges_file: Path) -> str:
    from tokenizers import ByteLevelBPETokenizer

    lines = files.read_small_text(merges_file, _LARGEST_FILE).splitlines()
    merges = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    tokenizer = ByteLevelBPETokenizer(vocabulary, merges)
    if "<|endoftext|>" in vocabulary:
        tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer.to_str()


def _converted(name: str) -> Tokenizer:
    """Older layouts, such as SentencePiece files, which transformers can convert."""
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        config = loaded.special_tokens_map | {"chat_template": loaded.chat_template}
        return HuggingFaceTokenizer(loaded.backend_tokenizer.to_str(), config)
    except Exception as error:
        raise UserError(
            f"--tokenizer {name} does not load ({first_line(error, 160)}). Pass a "
            "tokenizer.json; tokenizers that bring their own code are never run."
        ) from None
