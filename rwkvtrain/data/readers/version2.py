"""Data version 2, for the runs that began with it."""

from pathlib import Path

from rwkvtrain.data.readers import hub_sets_version2
from rwkvtrain.data.readers.reader import Reader
from rwkvtrain.data.tokenization import chat


class SecondReader(Reader):
    chat_form = chat.ChatForm(is_g1=False, ends_at_end_token=False)
    reads_local_sets = False
    what_changed = "read data sets through `datasets`, and write tools as RWKV-7 G1 does"

    def fetch_hub_set(self, entry: str, split: str, cache: Path) -> list[Path]:
        return hub_sets_version2.fetch(entry, split, cache)

    def pinned_to_commit(self, entry: str, split: str, cache: Path) -> str:
        return entry
