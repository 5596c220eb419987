"""Tokenise sources into a corpus, as a stream: memory does not grow with the input."""

import struct
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from rwkvtrain import console, files
from rwkvtrain.config import Settings
from rwkvtrain.data import binidx, chat, ids
from rwkvtrain.data.corpus import Facts, TextCounter
from rwkvtrain.data.cutting import Cutter, Piece
from rwkvtrain.data.documents import Conversation, Text, read_documents
from rwkvtrain.data.ids import Ids
from rwkvtrain.data.sources import Source
from rwkvtrain.data.streams import formats_inside, open_streams
from rwkvtrain.data.tokenizers import Tokenizer
from rwkvtrain.errors import UserError

BATCH_CHARACTERS = 2 << 20
ITEM_COST = 64  # what one more item in a batch weighs, in characters
LONGEST_CONVERSATION = 1 << 20  # characters; the rest lies far beyond any window

Item = Piece | Conversation | Ids


def read_texts(sources: list[Source], settings: Settings, label: str) -> Iterator[str]:
    """All the text that a tokenizer will meet, for learning one."""
    with console.progress(label, total_bytes(sources), "B") as advance:
        for source in sources:
            if source.format in ids.FORMATS:
                raise UserError(
                    f"A tokenizer cannot be learned from the token ids in {source.path}. "
                    "Pass the --tokenizer that made them."
                )
            for part in _documents(source, settings, advance, Facts()):
                if isinstance(part, Text):
                    yield part.text
                else:
                    yield from (text for text, _ in chat.rwkv_form(part.messages))


def build_corpus(
    prefix: Path, sources: list[Source], tokenizer: Tokenizer, settings: Settings
) -> None:
    with (
        binidx.Writer(prefix, tokenizer.vocab_size) as writer,
        console.progress("Tokenising", total_bytes(sources), "B") as advance,
        ThreadPoolExecutor(2) as pool,
    ):
        builder = _Builder(prefix, writer, tokenizer, _is_one_text(sources, settings))
        # One batch is read and two are encoded at a time, so that no core waits for Python.
        waiting = []
        for batch in _batches(builder.items(sources, settings, advance)):
            waiting.append((batch, pool.submit(builder.encode, batch)))
            if len(waiting) == 2:
                done, encoded = waiting.pop(0)
                builder.write(done, encoded.result())
        for done, encoded in waiting:
            builder.write(done, encoded.result())
        if not writer.tokens:
            what = "answers by an assistant" if builder.facts.unanswered else "text"
            raise UserError(f"Found no {what} in {describe(sources)}. Check the files.")
        builder.finish()


def total_bytes(sources: list[Source]) -> int:
    return sum(source.path.stat().st_size for source in sources)


def describe(sources: list[Source]) -> str:
    more = f" and {console.count(len(sources) - 1, 'more file')}" if len(sources) > 1 else ""
    return f"{sources[0].path}{more}"


class _Builder:
    def __init__(
        self, prefix: Path, writer: binidx.Writer, tokenizer: Tokenizer, one_text: bool
    ) -> None:
        self._prefix, self._writer, self._tokenizer = prefix, writer, tokenizer
        end = tokenizer.end_of_document
        self._end = np.array([] if one_text or end is None else [end], np.int32)
        self._cutter, self._counter = Cutter(tokenizer), TextCounter()
        self._all_text = True
        self._chat_files = [
            writer.enter_context(Path(f"{prefix}{suffix}").open("wb"))  # noqa: SIM115
            for suffix in (".mask", ".answers")
        ]
        self.facts = Facts(tokenizer=tokenizer.fingerprint)
        tokenizer.unseen.clear()

    def items(
        self, sources: list[Source], settings: Settings, advance: Callable[[int], object]
    ) -> Iterator[Item]:
        first_of_kind: dict[bool, Path] = {}
        for source in sources:
            for item in self._items_of(source, settings, advance):
                self.facts.chat = isinstance(item, Conversation) or (
                    isinstance(item, Ids) and item.mask is not None
                )
                first_of_kind.setdefault(self.facts.chat, source.path)
                if len(first_of_kind) == 2:
                    raise UserError(
                        f"{first_of_kind[True]} holds conversations and {first_of_kind[False]} "
                        "plain text. They are batched differently: train on them in two runs."
                    )
                self._all_text &= isinstance(item, Piece)
                yield item

    def _items_of(
        self, source: Source, settings: Settings, advance: Callable[[int], object]
    ) -> Iterator[Item]:
        if source.format in ids.FORMATS:
            for item in ids.read_ids(source, self._tokenizer):
                advance(item.tokens.nbytes)
                yield item
            return
        for part in _documents(source, settings, advance, self.facts):
            if isinstance(part, Text):
                self._counter.add(part.text.encode(errors="surrogateescape"), part.ends_document)
                yield from self._cutter.feed(part)
            elif any(map(chat.is_answer, part.messages)):
                yield part
            else:
                self.facts.unanswered += 1

    def encode(self, batch: list[Item]) -> list[Ids]:
        tokenizer = self._tokenizer
        texts = [item.lead_in + item.text for item in batch if isinstance(item, Piece)]
        talks = [chat.render(item, tokenizer) for item in batch if isinstance(item, Conversation)]
        plain = iter(tokenizer.encode_batch(texts))
        marked = iter(tokenizer.encode_marked([_shortened(talk) for talk in talks]))
        results = []
        for item in batch:
            if isinstance(item, Piece):
                results.append(Ids(next(plain)[item.lead_tokens :], item.ends_document))
            elif isinstance(item, Conversation):
                tokens, mask = next(marked)
                if not tokenizer.chat_template:  # a template has its own end mark
                    tokens = np.append(tokens, self._end)
                    mask = np.append(mask, mask[-1:][: len(self._end)])
                results.append(Ids(tokens, True, mask))
            else:
                results.append(item)
        return results

    def write(self, batch: list[Item], encoded: list[Ids]) -> None:
        for item, result in zip(batch, encoded, strict=True):
            self._writer.add(result.tokens)
            if result.mask is not None:
                # The first token is never a target.
                scored = np.flatnonzero(result.mask[1:])
                first = scored[0] + 1 if len(scored) else binidx.LONGEST_SEQUENCE
                self._chat_files[0].write(result.mask.astype(bool).tobytes())
                self._chat_files[1].write(struct.pack("<i", first))
            if result.ends_document:
                if isinstance(item, Piece):
                    self._writer.add(self._end)
                self._writer.end_document()

    def finish(self) -> None:
        self._writer.finish()
        facts = self.facts
        for file in self._chat_files:
            file.close()
            if not facts.chat:
                Path(file.name).unlink()
        hashed = (".bin", ".mask") if facts.chat else (".bin",)
        facts.fingerprint = files.digest(
            *(files.file_sha256(Path(f"{self._prefix}{suffix}")) for suffix in hashed)
        )
        if self._all_text:
            facts.text_bytes, facts.words = self._counter.bytes, self._counter.words
        facts.forced_cuts = self._cutter.forced_cuts
        facts.unseen = dict(self._tokenizer.unseen.most_common())
        facts.save(self._prefix)


def _documents(
    source: Source, settings: Settings, advance: Callable[[int], object], facts: Facts
) -> Iterator[Text | Conversation]:
    empty = True
    for stream in open_streams(source, advance):
        for part in read_documents(stream, settings):
            empty = False
            yield part
    if empty and source.named_directly:
        raise UserError(
            f"{source.path} is empty: it holds no text. Check the file, or leave it out."
        )
    facts.empty_files += empty


def _is_one_text(sources: list[Source], settings: Settings) -> bool:
    if len(sources) > 1 or settings.doc_separator is not None:
        return False
    return formats_inside(sources[0]) == ["text"]


def _shortened(segments: chat.Segments) -> chat.Segments:
    room, kept = LONGEST_CONVERSATION, []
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
            size += sum(2 * len(message["content"]) for message in item.messages)
        else:
            size += len(item.tokens)
        if (size := size + ITEM_COST) >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
