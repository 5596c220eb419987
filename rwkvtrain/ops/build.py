"""The cache of compiled kernels, shared by all processes and keyed by all that shapes a build."""

from collections.abc import Callable
from pathlib import Path

from rwkvtrain.base import files
from rwkvtrain.ops.backend import BackendError


def read_sources(*patterns: str) -> dict[str, str]:
    """The bundled kernel sources that match under `cuda/`, by file name."""
    root = files.bundled("cuda")
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def cached_build(label: str, key: object, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for this key, now or in any earlier process."""
    folder = files.cache_home() / "kernels" / f"{label}-{files.digest(key)}"
    try:
        files.build_once(folder, build)
    except OSError as error:
        raise BackendError(
            f"cannot build in {folder.parent}: {error.strerror or error}. "
            "Set RWKVTRAIN_CACHE to a folder that you can write to"
        ) from None
    return folder
