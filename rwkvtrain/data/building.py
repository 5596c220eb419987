"""Tokenise sources into a corpus, as a stream: memory does not grow with the input."""

import struct
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rwkvtrain.base import console, files
from rwkvtrain.base.errors import UserError
from rwkvtrain.config.sections import FIRST_READING, DataConfig
from rwkvtrain.data import binidx, ids
from rwkvtrain.data.corpus import Facts, TextCounter
from rwkvtrain.data.ids import Ids
from rwkvtrain.data.readers import findings, first_reading
from rwkvtrain.data.readers.documents import read_documents
from rwkvtrain.data.readers.findings import Findings, Kind
from rwkvtrain.data.readers.messages import Conversation
from rwkvtrain.data.readers.shapes import Text
from rwkvtrain.data.readers.sources import Source
from rwkvtrain.data.readers.streams import formats_inside, open_streams
from rwkvtrain.data.tokenization import chat
from rwkvtrain.data.tokenization.cutting import Cutter, Piece
from rwkvtrain.data.tokenization.tokenizers import Segments, Tokenizer

BATCH_CHARACTERS = 2 << 20
ITEM_COST = 64  # what one more item in a batch weighs, in characters


class _EndOfFile:
    """Follows each file's items, so that a share of each can be held out."""


Item = Piece | Conversation | Ids | _EndOfFile


@dataclass(frozen=True)
class _Encoded:
    ids: Ids
    left_out: list[tuple[Kind, str]] = field(default_factory=list)


def read_texts(sources: list[Source], config: DataConfig, label: str) -> Iterator[str]:
    """All the text that a tokenizer will meet, for learning one."""
    with console.progress(label, total_bytes(sources), "B") as advance:
        for source in sources:
            if source.format in ids.FORMATS:
                raise UserError(
                    f"A tokenizer cannot be learned from the token ids in {source.path}. "
                    "Pass the --tokenizer that made them."
                )
            for part in _documents(source, config, advance, Facts(), Findings()):
                if isinstance(part, Text):
                    yield part.text
                elif isinstance(part, Conversation):
                    yield from (text for text, _ in chat.rwkv_form(part).segments)


def build_corpus(
    prefix: Path, sources: list[Source], tokenizer: Tokenizer, config: DataConfig
) -> None:
    with (
        binidx.Writer(prefix, tokenizer.vocab_size) as writer,
        console.progress("Tokenising", total_bytes(sources), "B") as advance,
        ThreadPoolExecutor(2) as pool,
    ):
        builder = _Builder(prefix, writer, tokenizer, config, _is_one_text(sources, config))
        # One batch is read and two are encoded at a time, so that no core waits for Python.
        waiting = []
        for batch in _batches(builder.items(sources, advance)):
            waiting.append((batch, pool.submit(builder.encode, batch)))
            if len(waiting) == 2:
                done, encoded = waiting.pop(0)
                builder.write(done, encoded.result())
        for done, encoded in waiting:
            builder.write(done, encoded.result())
        if not writer.tokens:
            what = "answers by an assistant" if builder.facts.unanswered else "text"
            reasons = "".join(
                f" Note that {sentence}"
                for sentence in findings.sentences(builder.findings.counts())
            )
            raise UserError(f"Found no {what} in {describe(sources)}. Check the files.{reasons}")
        builder.finish()


def total_bytes(sources: list[Source]) -> int:
    return sum(source.path.stat().st_size for source in sources)


def describe(sources: list[Source]) -> str:
    more = f" and {console.count(len(sources) - 1, 'more file')}" if len(sources) > 1 else ""
    return f"{sources[0].path}{more}"


class _Builder:
    def __init__(
        self,
        prefix: Path,
        writer: binidx.Writer,
        tokenizer: Tokenizer,
        config: DataConfig,
        one_text: bool,
    ) -> None:
        self._prefix, self._writer, self._tokenizer = prefix, writer, tokenizer
        self._config, self._as_first_read = config, config.reading == FIRST_READING
        end = tokenizer.end_of_document
        self._end = np.array([] if one_text or end is None else [end], np.int32)
        self._cutter, self._counter = Cutter(tokenizer), TextCounter()
        self._all_text = self._at_document_start = True
        self._mask_file, self._answers_file = (
            writer.enter_context(Path(f"{prefix}{suffix}").open("wb"))  # noqa: SIM115
            for suffix in (".mask", ".answers")
        )
        self.facts = Facts(tokenizer=tokenizer.fingerprint, reading=config.reading)
        self.findings = Findings()
        tokenizer.unseen.clear()

    def items(self, sources: list[Source], advance: Callable[[int], object]) -> Iterator[Item]:
        first_of_kind: dict[bool, Path] = {}
        for source in sources:
            for item in self._items_of(source, advance):
                if isinstance(item, _EndOfFile):
                    yield item
                    continue
                self.facts.chat = isinstance(item, Conversation) or (
                    isinstance(item, Ids) and item.mask is not None
                )
                first_of_kind.setdefault(self.facts.chat, source.path)
                if len(first_of_kind) == 2:
                    raise UserError(
                        f"{first_of_kind[True]} holds conversations and {first_of_kind[False]} "
                        "plain text. To train on both, name each as a word of --data_file, and "
                        "give its share with --data_weights. Score them one at a time."
                    )
                self._all_text &= isinstance(item, Piece)
                yield item

    def _items_of(self, source: Source, advance: Callable[[int], object]) -> Iterator[Item]:
        if source.format in ids.FORMATS:
            for item in ids.read_ids(source, self._tokenizer):
                advance(item.tokens.nbytes)
                yield item
            yield _EndOfFile()
            return
        for part in _documents(source, self._config, advance, self.facts, self.findings):
            if isinstance(part, Text):
                self._counter.add(part.text.encode(errors="surrogateescape"), part.ends_document)
                yield from self._cutter.feed(part)
            elif isinstance(part, _EndOfFile) or part.answers():
                yield part
            else:
                self.facts.unanswered += 1

    def encode(self, batch: list[Item]) -> list[_Encoded | None]:
        tokenizer = self._tokenizer
        render = first_reading.render if self._as_first_read else chat.render
        texts = [item.lead_in + item.text for item in batch if isinstance(item, Piece)]
        talks = [render(item, tokenizer) for item in batch if isinstance(item, Conversation)]
        plain = iter(tokenizer.encode_batch(texts))
        shortened = [_shortened(talk.segments) for talk in talks]
        marked = zip(tokenizer.encode_marked(shortened), talks, strict=True)
        results: list[_Encoded | None] = []
        for item in batch:
            if isinstance(item, Piece):
                results.append(_Encoded(Ids(next(plain)[item.lead_tokens :], item.ends_document)))
            elif isinstance(item, Conversation):
                (tokens, mask), talk = next(marked)
                results.append(_Encoded(self._framed(tokens, mask), talk.left_out))
            else:
                results.append(_Encoded(item) if isinstance(item, Ids) else None)
        return results

    def _framed(self, tokens: np.ndarray, mask: np.ndarray) -> Ids:
        """A conversation between the marks of a document. A template writes its own."""
        if self._tokenizer.chat_template:
            return Ids(tokens, True, mask)
        started = self._started(tokens)
        before = np.zeros(len(started) - len(tokens), bool)
        after = np.full(len(self._end), mask[-1])
        return Ids(np.append(started, self._end), True, np.concatenate([before, mask, after]))

    def _started(self, tokens: np.ndarray) -> np.ndarray:
        return tokens if self._as_first_read else self._tokenizer.started(tokens)

    def write(self, batch: list[Item], encoded: list[_Encoded | None]) -> None:
        for item, result in zip(batch, encoded, strict=True):
            if result is None:
                self._end_file()
            elif isinstance(item, Piece):
                self._write_text(result.ids)
            else:
                for kind, name in result.left_out:
                    self.findings.note(kind, name)
                self._write_ids(result.ids)

    def _write_text(self, piece: Ids) -> None:
        self._writer.add(self._started(piece.tokens) if self._at_document_start else piece.tokens)
        self._at_document_start = piece.ends_document
        if piece.ends_document:
            self._writer.add(self._end)
            self._writer.end_document()

    def _write_ids(self, part: Ids) -> None:
        if part.mask is not None:
            scored = np.flatnonzero(part.mask[1:])  # the first token is never a target
            if not len(scored) and not self._as_first_read:
                self.facts.unanswered += 1
                return
            first = scored[0] + 1 if len(scored) else binidx.LONGEST_SEQUENCE
            self._mask_file.write(part.mask.astype(bool).tobytes())
            self._answers_file.write(struct.pack("<i", first))
        self._writer.add(part.tokens)
        if part.ends_document:
            self._writer.end_document()

    def _end_file(self) -> None:
        if not self._as_first_read:
            writer = self._writer
            self.facts.source_ends.append(writer.documents if self.facts.chat else writer.tokens)

    def finish(self) -> None:
        self._writer.finish()
        facts = self.facts
        for file in (self._mask_file, self._answers_file):
            file.close()
            if not facts.chat:
                Path(file.name).unlink()
        for suffix in facts.suffixes:
            facts.sha256[suffix] = files.file_sha256(Path(f"{self._prefix}{suffix}"))
        facts.fingerprint = facts.fingerprint_of(facts.sha256)
        if self._all_text:
            facts.text_bytes, facts.words = self._counter.bytes, self._counter.words
        facts.largest_id = self._writer.largest_id
        facts.forced_cuts = self._cutter.forced_cuts
        facts.unseen = dict(self._tokenizer.unseen.most_common())
        facts.findings = self.findings.counts()
        facts.save(self._prefix)


def _documents(
    source: Source,
    config: DataConfig,
    advance: Callable[[int], object],
    facts: Facts,
    found: Findings,
) -> Iterator[Text | Conversation | _EndOfFile]:
    empty = True
    for stream in open_streams(source, advance, found, config.reading):
        for part in read_documents(stream, config):
            empty = False
            yield part
        yield _EndOfFile()
    if empty and source.named_directly:
        raise UserError(
            f"{source.path} is empty: it holds no text. Check the file, or leave it out."
        )
    if empty:
        facts.empty_files += 1


def _is_one_text(sources: list[Source], config: DataConfig) -> bool:
    if len(sources) > 1 or config.doc_separator is not None:
        return False
    return formats_inside(sources[0], config.reading) == ["text"]


def _shortened(segments: Segments) -> Segments:
    room, kept = chat.LONGEST_CONVERSATION, []
    for text, scored in segments:
        if room > 0:
            kept.append((text[:room], scored))
        room -= len(text)
    return kept


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        if isinstance(item, Piece):
            # Memory follows UTF-8 bytes, which can be three for each character.
            size += len(item.text) * (1 if item.text.isascii() else 2)
        elif isinstance(item, Conversation):
            size += 2 * (len(str(item.messages)) + len(str(item.tools)))
        elif isinstance(item, Ids):
            size += len(item.tokens)
        if (size := size + ITEM_COST) >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
