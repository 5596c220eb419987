"""Cut long documents into pieces that encode to the same tokens as the whole would."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rwkvtrain.data.readers.shapes import TextPart
from rwkvtrain.data.tokenization.huggingface import HuggingFaceTokenizer
from rwkvtrain.data.tokenization.tokenizers import CUT_CONTEXT, Tokenizer

# Characters to aim for. Hugging Face tokenizers lose a quarter of their speed on longer texts.
CHUNK, HUGGING_FACE_CHUNK = 1 << 15, 1 << 12
MAX_CHUNK = 1 << 18
_TRIES = 8
_NO_LEAD = ("", 0)

# Places where tokenizers start afresh, the surest first: before white space, after a line
# break, and before punctuation that follows a word.
_BORDERS = [re.compile(p) for p in (r"(?<=\S)\s", r"(?<=\n)\S", r"(?<=[^\W_])[^\w\s']")]


@dataclass(frozen=True)
class Chunk:
    text: str
    ends_document: bool
    lead_in: str = ""  # context that is encoded in front of the text
    lead_tokens: int = 0  # how many tokens that makes, which are dropped again


class Chunker:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._chunk_size = (
            HUGGING_FACE_CHUNK if isinstance(tokenizer, HuggingFaceTokenizer) else CHUNK
        )
        self._held = ""
        self._lead = _NO_LEAD
        self.forced_cuts = 0

    def feed(self, part: TextPart) -> Iterator[Chunk]:
        text, start = self._held + part.text, 0
        # Each search sees the same text wherever the blocks end, so the cuts depend on it alone.
        while len(text) - start > (
            2 * self._chunk_size if part.ends_document else MAX_CHUNK + CUT_CONTEXT
        ):
            limit = min(start + MAX_CHUNK, len(text) - CUT_CONTEXT)
            found = self._find_cut(text, start + self._chunk_size, limit)
            if not found and len(text) - start <= MAX_CHUNK + CUT_CONTEXT:
                break
            if not found:
                self.forced_cuts += 1
            cut, lead = found or (limit, _NO_LEAD)
            yield self._chunk_of(text[start:cut], ends_document=False)
            start, self._lead = cut, lead
        self._held = text[start:]
        if part.ends_document:
            yield self._chunk_of(self._held, ends_document=True)
            self._held, self._lead = "", _NO_LEAD

    def _chunk_of(self, text: str, ends_document: bool) -> Chunk:
        lead_in, lead_tokens = self._lead
        return Chunk(text, ends_document, lead_in=lead_in, lead_tokens=lead_tokens)

    def _find_cut(self, text: str, first: int, limit: int) -> tuple[int, tuple[str, int]] | None:
        for cut in self._candidates(text, first, limit):
            left, right = text[max(0, cut - CUT_CONTEXT) : cut], text[cut : cut + CUT_CONTEXT]
            if (lead := self._tokenizer.lead_in(left, right)) is not None:
                return cut, lead
        return None

    def _candidates(self, text: str, first: int, limit: int) -> Iterator[int]:
        for border in _BORDERS:
            for match in itertools.islice(border.finditer(text, first, limit), _TRIES):
                yield match.start()
        if self._tokenizer.cuts_are_proved:
            yield from range(first, min(first + CUT_CONTEXT, limit))
