"""Stand in for a private part of a library. `rwkvtrain doctor` says if one has gone."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, stand_in: object) -> Iterator[None]:
    """It does nothing if this release of the library lacks that name."""
    if not hasattr(owner, name):
        yield
        return
    real = getattr(owner, name)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        setattr(owner, name, real)
