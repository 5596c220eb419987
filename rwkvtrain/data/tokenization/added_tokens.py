"""--add_tokens: a Hugging Face tokenizer with further tokens, and the pieces that each replaces."""

import json
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rwkvtrain.base import console, files
from rwkvtrain.base.errors import UserError
from rwkvtrain.data.tokenization.huggingface import HuggingFaceTokenizer
from rwkvtrain.data.tokenization.tokenizers import Tokenizer

_MAX_FILE, _MAX_TOKEN = 4 << 20, 100  # bytes, characters
_SPECIAL_TOKEN = re.compile(r"<\|.+\|>")
_SHIELD = "\ufdd0\ufdd1"  # noncharacters, which Unicode keeps for a program's own use


@dataclass(frozen=True)
class ExtendedTokenizer:
    tokenizer: Tokenizer
    # What each added token was split into before. The new ids are consecutive.
    old_ids_by_new_id: dict[int, list[int]] = field(default_factory=dict)
    added_tokens_fingerprint: str | None = None

    def embedding_size_needed(self, embedding_size: int | None) -> int | None:
        """The size of a model's embedding, once it has grown to hold the new tokens."""
        return embedding_size and max(embedding_size, max(self.old_ids_by_new_id, default=0) + 1)


def extend(tokenizer: Tokenizer, name: str) -> ExtendedTokenizer:
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise UserError(
            f"--add_tokens extends a Hugging Face tokenizer, and this one is {tokenizer.kind}, "
            "which other programs have built in. Drop the flag."
        )
    import tokenizers

    encoder = tokenizer.editable_copy()
    listed = read(name)
    pieces = _new_among(listed, tokenizer, name)
    if not pieces:
        return ExtendedTokenizer(tokenizer, added_tokens_fingerprint=fingerprint(listed))
    encoder.add_tokens(
        [
            tokenizers.AddedToken(
                token, normalized=False, special=bool(_SPECIAL_TOKEN.fullmatch(token))
            )
            for token in pieces
        ]
    )
    _shield_from_byte_decoding(encoder, list(pieces))
    by_id = {encoder.token_to_id(token): replaced for token, replaced in pieces.items()}
    extended = tokenizer.redefined(encoder.to_str())
    _check_spacing(tokenizer, extended, list(pieces))
    _warn_of_split_tokens(tokenizer, list(pieces))
    return ExtendedTokenizer(extended, by_id, fingerprint(listed))


def fingerprint(tokens: list[str]) -> str:
    return files.digest(tokens)


def read(name: str) -> list[str]:
    """A space before a token is part of it; those after it are taken for an accident."""
    path = Path(name).expanduser()
    text = files.read_small_text(path, _MAX_FILE)
    if path.suffix.lower() == ".json":
        tokens = _json_list(text, path)
    else:
        lines = re.split(r"\r\n?|\n", text)
        tokens = [line.rstrip() for line in lines]
        if indents := [line for line in lines if line.isspace()]:
            console.warn_once(
                f"{path}: lines of white space alone are left out: {_listed(indents)}. To add "
                'indents, name a .json file with a list of strings, such as ["    ", "\\t"].'
            )
    if not (tokens := list(dict.fromkeys(filter(None, tokens)))):
        raise UserError(f"{path} holds no tokens. Write one on each line.")
    for token in tokens:
        if len(token) > _MAX_TOKEN or any(unicodedata.category(c) == "Cs" for c in token):
            raise UserError(
                f"{path}: {token[:40]!r} is no token, which is text of at most {_MAX_TOKEN} "
                "characters. Write one on each line."
            )
    return tokens


def _json_list(text: str, path: Path) -> list[str]:
    try:
        tokens = json.loads(text)
    except (ValueError, RecursionError):
        tokens = None
    if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        raise UserError(f'{path} must hold a list of strings, such as ["<|tool|>", " och"].')
    return tokens


def _new_among(tokens: list[str], old: HuggingFaceTokenizer, name: str) -> dict[str, list[int]]:
    pieces = dict(zip(tokens, (ids.tolist() for ids in old.encode_batch(tokens)), strict=True))
    new, known, impossible = {}, [], []
    for token, replaced in pieces.items():
        if len(replaced) == 1 and old.decode(replaced).strip() == token.strip():
            known.append(token)
        elif not replaced or old.id_of(token) is not None:
            impossible.append(token)
        else:
            new[token] = replaced
    console.say(f"Tokens: {len(new):,} added from {name}")
    if known:
        console.say(f"The tokenizer has these already: {_listed(known)}")
    if impossible:
        console.warn(
            f"Not added, as the vocabulary uses their spelling for other text: "
            f"{_listed(impossible)}. They keep their old pieces."
        )
    return new


def _check_spacing(old: Tokenizer, new: Tokenizer, tokens: list[str]) -> None:
    """Some tokenizers start anew after an added token, with a space. Special tokens bear that."""
    if word := next((token for token in tokens if not _SPECIAL_TOKEN.fullmatch(token)), None):
        text = f"a{word}."
        before, after = (
            tokenizer.decode(tokenizer.encode(text).tolist()) for tokenizer in (old, new)
        )
        if after.count(" ") > before.count(" "):
            raise UserError(
                f"This tokenizer puts a space after each added token, so {text!r} would be learned "
                f"as {after!r}. Add only tokens of the form <|name|>. Or copy its files to a "
                'folder, set "legacy" or "add_prefix_space" to false in tokenizer_config.json, and '
                "pass that as --tokenizer."
            )


def _warn_of_split_tokens(old: HuggingFaceTokenizer, tokens: list[str]) -> None:
    """An added token is matched before all others, even inside one that the model knows."""
    added = set(tokens)
    spans = {len(token) for token in tokens}
    split = [
        text
        for text in (old.decode([index]) for index in range(old.vocab_size))
        if old.leading_special_token(text) is None
        and any(text[i : i + n] in added for n in spans for i in range(len(text) - n + 1))
    ]
    if split:
        console.warn(
            f"New tokens lie inside {console.count(len(split), 'old one')}, which will now be cut "
            f"up: {_listed(split)}. If the model still needs those, leave out the short tokens."
        )


def _listed(tokens: list[str]) -> str:
    more = f" and {len(tokens) - 8:,} more" if len(tokens) > 8 else ""
    return ", ".join(map(repr, tokens[:8])) + more


def _shield_from_byte_decoding(encoder: Any, tokens: list[str]) -> None:
    """A byte-level decoder reads the å of an added token as the byte E5, and so garbles it.

    It leaves a token alone if that has a character from outside its alphabet. So such tokens get
    one while they pass through it, within the file, where transformers does the same.
    """
    from tokenizers import Regex, decoders

    garbled = [
        token
        for token in tokens
        if encoder.decode([encoder.token_to_id(token)], skip_special_tokens=False).strip()
        != token.strip()
    ]
    if garbled:
        at_their_start = Regex(rf"\A(?=(?:{'|'.join(map(re.escape, garbled))})\z)")
        steps = decoders.Replace(at_their_start, _SHIELD), encoder.decoder
        encoder.decoder = decoders.Sequence([*steps, decoders.Replace(_SHIELD, "")])
