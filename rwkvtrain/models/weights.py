"""Read a model from what users hold: a weights file, a file on the Hub, or one of our folders."""

import dataclasses
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from rwkvtrain import files, hub
from rwkvtrain.data import vocabulary
from rwkvtrain.data.tokenizers import Tokenizer
from rwkvtrain.errors import UserError, first_line
from rwkvtrain.models.spec import RWKV4, ModelSpec
from rwkvtrain.models.stack import LanguageModel

FORMAT = 1
RECORD = "model.json"
_SUFFIXES = (".pth", ".pt", ".safetensors")
_WRAPPERS = re.compile(r"^((module|_forward_module|_orig_mod|model)\.)+")
_REFUSED = {
    "att.k_k": "is an RWKV-7 model",
    "att.time_maa_x": "is an RWKV-6 model",
    "att.ln_x": "is an RWKV-5 model",
    "head_q": "is the rare head_q/head_k variant of RWKV-4",
    "head_k": "is the rare head_q/head_k variant of RWKV-4",
    "pos_emb": "is the rare pos_emb variant of RWKV-4",
}


@dataclass(frozen=True)
class StoredModel:
    name: str
    paths: list[Path]
    weights: dict[str, Tensor]  # in fp32
    spec: ModelSpec
    recorded: bool = False  # otherwise the keys allow several readings, and `spec` is one
    tokenizer: Tokenizer | None = None
    ctx_len: int | None = None


def read_model(name: str) -> StoredModel:
    path = locate(name)
    if path.is_dir():
        return _read_folder(name, path)
    weights = _read_file(path)
    spec = _spec_from_keys(name, weights)
    return StoredModel(name, [path], _checked(name, weights, spec), spec)


def write_record(
    folder: Path, spec: ModelSpec, ctx_len: int, tokenizer: Tokenizer, weight_files: list[str]
) -> None:
    """What makes a folder of weights a model that opens without flags."""
    record = {"model_type": spec.model_type, "spec": dataclasses.asdict(spec), "ctx_len": ctx_len}
    files.write_json(folder / RECORD, {"format": FORMAT} | record | {"weights": weight_files})
    vocabulary.save(tokenizer, folder)


def locate(name: str) -> Path:
    """A weights file, or one of our folders."""
    path = Path(name).expanduser()
    if path.is_file():
        ours = path.name == "model.safetensors" and (path.parent / RECORD).is_file()
        return path.parent if ours else path
    for folder in (path, path / "final"):
        if (folder / RECORD).is_file():
            return folder
    if saved := sorted(path.glob("checkpoints/step-*")):
        raise UserError(f"{name} is an unfinished run. Name a checkpoint, such as {saved[-1]}.")
    if path.is_dir():
        return path / _only_weights(name, [child.name for child in path.iterdir()])
    if not (place := hub.split_id(name)):
        raise UserError(f"--load_model {name}: no such file or folder. Check the path.")
    repository, filename = place
    filename = filename or _only_weights(name, hub.list_files(repository, "--load_model"))
    if found := hub.download(repository, filename, "--load_model"):
        return found
    raise UserError(f"--load_model: {repository} has no file {filename}. Check the name.")


def _only_weights(name: str, filenames: list[str]) -> str:
    found = sorted(filename for filename in filenames if filename.lower().endswith(_SUFFIXES))
    if len(found) == 1:
        return found[0]
    if not found:
        raise UserError(f"{name} holds no .pth or .safetensors file. Check --load_model.")
    raise UserError(
        f"{name} holds several models: {', '.join(found[:8])}. Name one, as in {name}/{found[0]}."
    )


def _read_folder(name: str, folder: Path) -> StoredModel:
    record = files.read_versioned_json(folder / RECORD, FORMAT)
    try:
        spec, ctx_len = ModelSpec(**record["spec"]), int(record["ctx_len"])
        paths = [folder / filename for filename in record["weights"]]
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{folder / RECORD} is damaged. Restore it from a copy.") from None
    weights = {key: tensor for path in paths for key, tensor in _read_file(path).items()}
    tokenizer = vocabulary.saved_in(folder)
    return StoredModel(name, paths, _checked(name, weights, spec), spec, True, tokenizer, ctx_len)


def _read_file(path: Path) -> dict[str, Tensor]:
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
            content = load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} holds more than plain tensors, or is no PyTorch file. Loading other objects "
            "could run code. If you trust it, save its weights alone: "
            "torch.save(model.state_dict(), 'model.pth')."
        ) from None
    except (SafetensorError, RuntimeError, EOFError, OSError, ValueError, LookupError) as error:
        raise UserError(
            f"{path} is damaged, cut short or no model ({first_line(error)[:100]}). "
            "Copy or download it again."
        ) from None
    for key in ("state_dict", "model_state_dict", "module", "model"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no named weights. Save model.state_dict() in it.")
    return {_WRAPPERS.sub("", str(k)): v for k, v in content.items() if isinstance(v, Tensor)}


def _spec_from_keys(name: str, weights: dict[str, Tensor]) -> ModelSpec:
    for mark, what in _REFUSED.items():
        if any(mark in key for key in weights):
            raise UserError(
                f"{name} {what}, which is not supported. Use RWKV-4 or SpikeGPT weights."
            )
    for key in ("emb.weight", "blocks.0.ffn.key.weight"):
        if key not in weights or weights[key].ndim != 2:
            raise UserError(
                f"{name} has no matrix {key}; its weights start with {list(weights)[:3]}. "
                "Use RWKV-4 or SpikeGPT weights under their original names."
            )
    vocab_size, n_embd = weights["emb.weight"].shape
    layers = {match[1] for key in weights if (match := re.match(r"blocks\.(\d+)\.", key))}
    decays = [tensor.numel() for key, tensor in weights.items() if key.endswith("time_decay")]
    return ModelSpec(
        family=RWKV4,
        n_layer=len(layers),
        n_embd=n_embd,
        vocab_size=vocab_size,
        n_att=decays[0] if decays else n_embd,
        n_ffn=len(weights["blocks.0.ffn.key.weight"]),
        ffn_pre="blocks.0.ffnPre.key.weight" in weights,
    )


def _checked(name: str, weights: dict[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    with torch.device("meta"):
        expected = LanguageModel(spec).state_dict()
    for problem, keys in (
        ("lacks", expected.keys() - weights.keys()),
        ("has unknown", weights.keys() - expected.keys()),
    ):
        if keys:
            raise UserError(
                f"{name} {problem} weights: {', '.join(sorted(keys)[:4])} ({len(keys)} in all). "
                "Use a complete RWKV-4 or SpikeGPT file."
            )
    checked = {}
    for key, wanted in expected.items():
        found = weights.pop(key)
        # Inference code often stores the mixing vectors squeezed.
        if found.squeeze().shape != wanted.squeeze().shape or not found.is_floating_point():
            raise UserError(
                f"{name}: {key} is {found.dtype} {tuple(found.shape)}, where floats of the shape "
                f"{tuple(wanted.shape)} belong. Use the original file, not a converted one."
            )
        # A copy, so that tied weights part and nothing stays mapped from the file.
        checked[key] = torch.empty(wanted.shape).copy_(found.detach().reshape(wanted.shape))
        if not checked[key].isfinite().all():
            raise UserError(f"{name}: {key} holds NaN or infinity. Use an earlier checkpoint.")
    return checked
