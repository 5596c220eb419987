"""The one place that chooses a reader. A run keeps the data version that it began with."""

from collections.abc import Sequence

from rwkvtrain.config.sections import DataConfig
from rwkvtrain.data.readers import sources
from rwkvtrain.data.readers.reader import Reader
from rwkvtrain.data.readers.version1 import FirstReader
from rwkvtrain.data.readers.version2 import SecondReader

_READERS = {1: FirstReader(), 2: SecondReader(), 3: Reader()}


def reader_of(data_version: int) -> Reader:
    return _READERS[data_version]


def find_sources(entries: Sequence[str], config: DataConfig, split: str) -> list[sources.DataFile]:
    return sources.expand(entries, config, split, reader_of(config.data_version))
