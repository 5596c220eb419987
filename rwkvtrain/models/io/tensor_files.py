"""Named tensors in a .pth or .safetensors file, with any text that is stored beside them."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from rwkvtrain.base.errors import UserError, first_line

Metadata = dict[str, str]
_SECTION = "rwkvtrain"


def read_all(paths: list[Path]) -> dict[str, Tensor]:
    return {key: tensor for path in paths for key, tensor in read(path).items()}


def read(path: Path) -> dict[str, Tensor]:
    return read_with_metadata(path)[0]


def read_with_metadata(path: Path) -> tuple[dict[str, Tensor], Metadata]:
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith((b"version https://git-lfs", b"<")) and head[8:9] != b"{":
        raise UserError(
            f"{path} is a Git LFS pointer or a web page, not the weights. Run `git lfs pull`, or "
            "download the file itself."
        )
    content: Any
    try:
        if head[8:9] == b"{":
            with safe_open(path, "pt") as opened:
                return load_file(path), opened.metadata() or {}
        content = torch.load(
            path, map_location="cpu", weights_only=True, mmap=head.startswith(b"PK")
        )
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} holds more than plain tensors, or is no PyTorch file. Loading other objects "
            "could run code. If you trust it, save its weights alone: "
            "torch.save(model.state_dict(), 'model.pth')."
        ) from None
    except (SafetensorError, RuntimeError, EOFError, OSError, ValueError, LookupError) as error:
        raise UserError(
            f"{path} is damaged, cut short or no model ({first_line(error, 100)}). "
            "Copy or download it again."
        ) from None
    for key in ("state_dict", "model_state_dict", "module", "model"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no named weights. Save model.state_dict() in it.")
    tensors = {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
    return tensors, (getattr(content, "_metadata", None) or {}).get(_SECTION, {})


def write_safetensors(path: Path, tensors: dict[str, Tensor], metadata: Metadata) -> None:
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"} | metadata)
    path.chmod(mode)  # safetensors writes files that only their owner can read


def write_pth(path: Path, tensors: dict[str, Tensor], metadata: Metadata) -> None:
    content: Any = tensors
    if metadata:  # where torch's own state dicts have theirs, so that every key stays a weight
        content = OrderedDict(tensors)
        content._metadata = {_SECTION: metadata}
    with path.open("wb") as file:
        torch.save(content, file)
