"""How today's data version turns files into tokens. An older version is a subclass."""

from collections.abc import Iterator
from pathlib import Path

from rwkvtrain.config.sections import DataConfig
from rwkvtrain.data.readers import documents, hub_sets
from rwkvtrain.data.readers.messages import Conversation
from rwkvtrain.data.readers.pairs import Pair
from rwkvtrain.data.readers.shapes import TextPart
from rwkvtrain.data.readers.streams import Stream
from rwkvtrain.data.readers.walking import FileRules
from rwkvtrain.data.tokenization import chat
from rwkvtrain.data.tokenization.tokenizers import Tokenizer


class Reader(FileRules):
    adds_bos = True
    drops_unscored_chats = True  # those in which the template leaves no token to score
    holds_out_of_each_file = True
    chat_form = chat.TODAY
    what_changed = ""  # since this version, as the end of "Newer runs read differently: they ..."

    def fetch_hub_set(self, entry: str, split: str, cache: Path) -> list[Path]:
        return [hub_sets.fetch(entry, split, cache)]

    def pinned_to_commit(self, entry: str, split: str, cache: Path) -> str:
        return hub_sets.pinned_to_commit(entry, split, cache)

    def read(self, stream: Stream, config: DataConfig) -> Iterator[TextPart | Conversation | Pair]:
        if config.reads_pairs:
            return documents.read_pairs(stream)
        if stream.format == "text":
            return documents.read_plain_text(stream, config.doc_separator)
        return self.read_records(stream, config.text_key)

    def read_records(
        self, stream: Stream, text_key: str | None
    ) -> Iterator[TextPart | Conversation]:
        return documents.read_records(stream, text_key)

    def render(self, conversation: Conversation, tokenizer: Tokenizer) -> chat.Rendering:
        return chat.render(conversation, tokenizer, self.chat_form)

    def cache_key(self, tokenizer: Tokenizer) -> object:
        """What decides the tokens, besides the tokenizer's fingerprint."""
        return tokenizer.behaviour
