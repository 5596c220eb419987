"""Files from the Hugging Face Hub, with its many failures turned into one kind of message."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rwkvtrain.base.errors import UserError, first_line


def split_id(name: str) -> tuple[str, str] | None:
    """(repository, path inside it) if `name` could be a Hub id rather than a mistyped path."""
    parts = name.split("/")
    if not all(re.fullmatch(r"\w[\w.-]*", part) for part in parts) or Path(parts[0]).is_dir():
        return None
    repository = "/".join(parts[:2])
    if repository.lower().endswith((".json", ".txt", ".pth", ".pt", ".safetensors")):
        return None
    return repository, "/".join(parts[2:])


def download(repository: str, filename: str, flag: str, beside: Path | None = None) -> Path | None:
    """The file's place in the Hub's cache, or None if the repository has no such file.

    It comes from the same commit as the download `beside`, since the repository may have moved on.
    """
    revision = beside.parent.name if beside else None
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    # Asking the cache first keeps nodes without a network from waiting for a time-out.
    with _explained(repository, flag):
        if cached := try_to_load_from_cache(repository, filename, revision=revision):
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(repository, filename, revision=revision))
        except EntryNotFoundError as error:
            # Mirrors answer a plain 404, which the client reports as a network failure.
            answers = (getattr(cause, "response", None) for cause in (error, error.__cause__))
            if any(answer is not None and answer.status_code == 404 for answer in answers):
                return None
            raise


def download_if_offered(
    repository: str, filenames: Iterable[str], beside: Path | None = None
) -> None:
    """Files that a model can do without: a node with no network goes on with those that it has."""
    with suppress(UserError):
        for filename in filenames:
            download(repository, filename, "", beside)


def download_data(repository: str, filename: str, folder: Path) -> Path:
    """A file of a data set, into `folder` and not into the Hub's cache."""
    from huggingface_hub import hf_hub_download

    endpoint = os.environ.get("HF_ENDPOINT") or None  # the client reads it only on import
    return Path(
        hf_hub_download(
            repository, filename, repo_type="dataset", local_dir=folder, endpoint=endpoint
        )
    )


def list_files(repository: str, flag: str) -> list[str]:
    from huggingface_hub import list_repo_files

    with _explained(repository, flag):
        return list_repo_files(repository)


@contextmanager
def _explained(repository: str, flag: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(
            f"{flag}: {repository} is no file or folder here, and the Hub did not supply it "
            f"({first_line(error, 120)}). Check the name; without a network, download it "
            "elsewhere and pass its path."
        ) from None
