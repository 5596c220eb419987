"""The tokenizers, behind one interface. `vocabulary.py` chooses among them."""

import ast
import functools
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rwkvtrain import files
from rwkvtrain.data import words
from rwkvtrain.data.documents import replace_surrogates
from rwkvtrain.errors import UserError, first_line

UNKNOWN = "\ufffd"
CUT_CONTEXT = 128  # characters on each side of a cut that may change the tokens there
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")

Segments = list[tuple[str, bool]]  # pieces of one text, and whether each is scored


class Tokenizer(ABC):
    kind: str
    vocab_size: int
    end_of_document: int | None
    chat_template: str | None = None
    # Whether `lead_in` is right anywhere, or only between words.
    cuts_are_proved = True

    def __init__(self) -> None:
        self.unseen: Counter[str] = Counter()  # what had to be replaced so far

    @property
    @abstractmethod
    def fingerprint(self) -> str: ...

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> list[np.ndarray]: ...

    @abstractmethod
    def to_bytes(self, ids: Sequence[int]) -> bytes: ...

    def save(self, folder: Path) -> None:  # noqa: B027
        """Write the vocabulary, unless the kind alone fixes it."""

    def encode(self, text: str) -> np.ndarray:
        return self.encode_batch([text])[0]

    def decode(self, ids: Sequence[int]) -> str:
        return self.to_bytes(ids).decode(errors="replace")

    def encode_marked(self, texts: list[Segments]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each text, its tokens and which of them are scored."""
        encoded = iter(self.encode_batch([part for text in texts for part, _ in text]))
        results = []
        for text in texts:
            parts = [next(encoded) for _ in text]
            mask = np.repeat([scored for _, scored in text], [len(part) for part in parts])
            results.append((np.concatenate(parts), mask))
        return results

    def lead_in(self, left: str, right: str) -> tuple[str, int] | None:
        """How to encode the text after a cut so that no token changes, or None if one would.

        The answer is text to put in front of it, and the number of tokens to drop for that.
        """
        return "", 0


class ByteTokenizer(Tokenizer):
    kind = "bytes"
    vocab_size = 256
    end_of_document = 0
    fingerprint = "bytes"

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts]

    def to_bytes(self, ids: Sequence[int]) -> bytes:
        return bytes(map(int, ids))


class CharTokenizer(Tokenizer):
    kind = "char"

    def __init__(self, characters: Sequence[str]) -> None:
        super().__init__()
        self.characters, self.vocab_size = list(characters), len(characters)
        ids = {character: index for index, character in enumerate(characters)}
        # SpikeGPT's vocabularies have neither of our two special characters.
        self.end_of_document = ids.get("\0", ids.get("\n"))
        self._unknown = ids.get(UNKNOWN, ids.get(" ", 0))
        self._table = np.full(0x110000, -1, np.int32)
        self._table[[ord(character) for character in ids]] = list(ids.values())

    @property
    def fingerprint(self) -> str:
        return files.digest(self.characters)

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        results = []
        for text in texts:
            points = code_points(text)
            ids = self._table[points]
            if (missing := ids < 0).any():
                self.unseen.update(map(chr, points[missing].tolist()))
                ids[missing] = self._unknown
            results.append(ids)
        return results

    def to_bytes(self, ids: Sequence[int]) -> bytes:
        return "".join(self.characters[index] for index in ids).encode(errors="surrogateescape")

    def save(self, folder: Path) -> None:
        files.write_json(folder / "vocab.json", dict(enumerate(self.characters)))


class _UnicodeTokenizer(Tokenizer):
    """Tokenizers written in Rust take only valid Unicode."""

    def _valid(self, texts: list[str]) -> list[str]:
        cleaned = [replace_surrogates(text) for text in texts]
        for before, after in zip(texts, cleaned, strict=True):
            if before is not after:
                self.unseen.update(a for a, b in zip(before, after, strict=True) if a != b)
        return cleaned


class WorldTokenizer(_UnicodeTokenizer):
    kind = "world"
    end_of_document = 0
    fingerprint = "rwkv_vocab_v20230424"

    def __init__(self) -> None:
        super().__init__()
        try:
            from pyrwkv_tokenizer import RWKVTokenizer
        except ImportError:
            raise UserError("--tokenizer world needs: pip install pyrwkv-tokenizer") from None
        self._encoder = RWKVTokenizer()
        self.vocab_size = 65536  # as in the models; the last few ids are unused

    @functools.cached_property
    def _table(self) -> dict[int, bytes]:
        # The library's own decode panics on a partial character.
        table = {}
        for line in Path(self._encoder.vocab_filepath).read_bytes().splitlines():
            index, _, rest = line.decode().partition(" ")
            token = ast.literal_eval(rest.rpartition(" ")[0])
            table[int(index)] = token if isinstance(token, bytes) else token.encode()
        return table

    @functools.cached_property
    def _neighbours(self) -> set[bytes]:
        return {token[i : i + 2] for token in self._table.values() for i in range(len(token) - 1)}

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int32) for ids in self._encoder.encode_batch(self._valid(texts))]

    def to_bytes(self, ids: Sequence[int]) -> bytes:
        return b"".join(self._table.get(index, b"") for index in ids)

    def lead_in(self, left: str, right: str) -> tuple[str, int] | None:
        # Matching is greedy, so a cut is safe exactly when no token can reach across it.
        before, after = (replace_surrogates(text).encode() for text in (left[-1], right[0]))
        return None if before[-1:] + after[:1] in self._neighbours else ("", 0)


class HuggingFaceTokenizer(_UnicodeTokenizer):
    kind = "huggingface"
    cuts_are_proved = False

    def __init__(self, definition: str, config: dict[str, Any]) -> None:
        """From the contents of a tokenizer.json and of its tokenizer_config.json, if any."""
        import tokenizers

        super().__init__()
        self._encoder = tokenizers.Tokenizer.from_str(definition)
        self._encoder.no_truncation()
        self._encoder.no_padding()
        self._definition = definition
        self.vocab_size = max(self._encoder.get_vocab().values()) + 1
        self.special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token", "unk_token", "pad_token")
            if (token := config.get(name))
        }
        ends = (self.special_tokens.get("eos_token", ""), *_END_TOKENS)
        known = [index for end in ends if (index := self._encoder.token_to_id(end)) is not None]
        self.end_of_document = known[0] if known else None
        template = config.get("chat_template")
        if isinstance(template, list):
            template = {item["name"]: item["template"] for item in template}.get("default")
        self.chat_template = template

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same for copies that other versions of the library have saved."""
        parts = json.loads(self._encoder.to_str())
        rules = [parts["normalizer"], parts["pre_tokenizer"], parts["model"].get("merges")]
        return files.digest(self._encoder.get_vocab(), rules, self.end_of_document)

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        def encode(parts: list[str]) -> list[list[int]]:
            return [found.ids for found in self._encode(self._encoder.encode_batch_fast, parts)]

        texts = self._valid(texts)
        by_words = self._restarts_at_spaces and words.encode_by_words(texts, encode)
        return by_words or [np.array(ids, np.int32) for ids in encode(texts)]

    def to_bytes(self, ids: Sequence[int]) -> bytes:
        return self._encoder.decode(list(map(int, ids)), skip_special_tokens=False).encode()

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self._definition, encoding="utf-8")
        template = {"chat_template": self.chat_template} if self.chat_template else {}
        files.write_json(folder / "tokenizer_config.json", self.special_tokens | template)

    def encode_marked(self, texts: list[Segments]) -> list[tuple[np.ndarray, np.ndarray]]:
        # Encoded whole, as at inference. A token counts by its last character.
        whole = ["".join(part for part, _ in text) for text in texts]
        results = []
        for text, encoding in zip(
            texts, self._encode(self._encoder.encode_batch, whole), strict=True
        ):
            scored = np.repeat([mark for _, mark in text], [len(part) for part, _ in text])
            ends = np.array([end for _, end in encoding.offsets], np.int64)
            results.append((np.array(encoding.ids, np.int32), scored[np.maximum(ends - 1, 0)]))
        return results

    def lead_in(self, left: str, right: str) -> tuple[str, int] | None:
        if self._restarts_at_spaces and right[0] == " " != left[-1] and left[-1].isprintable():
            return "", 0
        # Some tokenizers treat the start of a text specially, so the lead-in is real context.
        left, right = replace_surrogates(left), replace_surrogates(right)
        alone, joined = (self._encode(self._encoder.encode, t).ids for t in (left, left + right))
        return (left, len(alone)) if joined[: len(alone)] == alone else None

    @functools.cached_property
    def _restarts_at_spaces(self) -> bool:
        """True of GPT-2's and NeoX's rules: no token reaches from a word into the next space."""
        rules, normalizer = self._encoder.pre_tokenizer, self._encoder.normalizer
        if type(rules).__name__ != "ByteLevel" or rules.add_prefix_space or not rules.use_regex:
            return False
        return (normalizer is None or type(normalizer).__name__ == "NFC") and not any(
            token.rstrip or token.single_word or " " in token.content.lstrip(" ")
            for token in self._encoder.get_added_tokens_decoder().values()
        )

    @functools.cached_property
    def templating(self) -> Any:
        """transformers' view of this tokenizer, which renders chat templates in a sandbox."""
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(
            tokenizer_object=self._encoder, chat_template=self.chat_template, **self.special_tokens
        )

    @staticmethod
    def _encode(method: Any, text: str | list[str]) -> Any:
        try:
            return method(text, add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(
                f"The tokenizer cannot encode this text: {first_line(error)}. Use another one."
            ) from None


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", errors="surrogatepass"), "<u4")
