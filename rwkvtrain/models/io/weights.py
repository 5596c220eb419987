"""Read a model from what users hold: a weights file or a folder, here or on the Hub."""

import dataclasses
import functools
import itertools
import pickle
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from rwkvtrain.base import checksums, console, files, hub
from rwkvtrain.base.errors import UserError, first_line
from rwkvtrain.config.sections import FIRST_READING, READING
from rwkvtrain.data.tokenization import vocabulary
from rwkvtrain.data.tokenization.huggingface import HuggingFaceTokenizer
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.models import hf_config, huggingface
from rwkvtrain.models.interface import Model
from rwkvtrain.models.io import keys
from rwkvtrain.models.spec import GPT, Adapter, ModelSpec

FORMAT = 2
RECORD = "model.json"
_SUFFIXES = (".pth", ".pt", ".safetensors")
# Other trainers save a model inside these. Our own files have the network's names as they are.
_WRAPPERS = re.compile(r"^((module|_forward_module|_orig_mod|model)\.)+")


@dataclass(frozen=True)
class StoredModel:
    name: str
    paths: list[Path]
    weights: keys.Weights  # mapped from the files; a GPT-style model's are left to transformers
    spec: ModelSpec
    recorded: bool = False  # otherwise the keys may allow several readings, and `spec` is one
    tokenizer: Tokenizer | None = None
    ctx_len: int | None = None
    adapter: Adapter | None = None  # with one, `weights` are only its own
    base: "StoredModel | None" = None
    reading: int = READING  # of the data that it was trained on here
    sha256: list[str] | None = None  # of `paths`, if they were just checked

    @property
    def tokenizer_as_it_came(self) -> Tokenizer | None:
        """The first release kept no tokenizer's own files, but an adapter's base still has them."""
        own, bases = self.tokenizer, self.base and self.base.tokenizer_as_it_came
        if not (isinstance(own, HuggingFaceTokenizer) and bases) or own.originals:
            return own
        same = (own.fingerprint, own.chat_template) == (bases.fingerprint, bases.chat_template)
        return bases if same else own

    @functools.cached_property
    def hash(self) -> str:
        return files.digest(self.sha256 or [files.file_sha256(path) for path in self.paths])


def read_model(name: str, base: str | None = None, checked: bool = False) -> StoredModel:
    """`base` says where an adapter's base model is, if not where it was trained.

    Our own folders are held to their checksums, unless the caller has `checked` them.
    """
    path = locate(name)
    if (path / RECORD).is_file():
        return _read_ours(name, path, base, checked)
    if path.is_dir():
        return _read_hugging_face(name, path)
    if (path.parent / checksums.NAME).is_file():
        _refuse_damage(path.parent, [path])
    weights = {_WRAPPERS.sub("", key): value for key, value in _read_file(path).items()}
    if weights and all(".lora_" in key or key.endswith(".time_state") for key in weights):
        return _read_lone_state(name, path, weights, base)
    spec = keys.spec_of(name, weights)
    return StoredModel(name, [path], keys.checked(name, weights, spec), spec)


def write_record(
    folder: Path,
    model: Model,
    ctx_len: int,
    tokenizer: Tokenizer,
    shards: dict[str, Any],
    step: int,
    reading: int,
) -> None:
    """What makes a folder of weights a model that opens without flags."""
    record = {"format": FORMAT, "model_type": model.spec.model_type, "ctx_len": ctx_len}
    record |= {"spec": dataclasses.asdict(model.spec), "weights": list(shards), "step": step}
    record["reading"] = reading
    if model.adapter:
        record["adapter"] = dataclasses.asdict(model.adapter)
    elif isinstance(model, huggingface.HuggingFaceModel):
        model.write_configs(folder, torch.float32, tokenizer)
        model.write_index(folder, shards)
    files.write_json(folder / RECORD, record)
    vocabulary.save(tokenizer, folder)


def locate(name: str) -> Path:
    """A weights file, one of our folders, or a Hugging Face folder."""
    path = Path(name).expanduser()
    if path.is_file():
        whole = (path.parent / RECORD).is_file() or _is_hugging_face(path.parent)
        named = path.name in (*huggingface.WEIGHTS, "adapter.safetensors", huggingface.CONFIG)
        return path.parent if whole and named else path
    saved = sorted(path.glob("checkpoints/step-*"))
    if saved and (path / "final" / RECORD).is_file():
        step = files.read_versioned_json(path / "final" / RECORD, FORMAT).get("step")
        if str(step) != saved[-1].name.removeprefix("step-").lstrip("0"):
            console.warn(
                f"{name} ended at step {step}, and those weights are used. It was resumed since: "
                f"for the latest, name {console.quoted(saved[-1])}."
            )
    for folder in (path, path / "final"):
        if (folder / RECORD).is_file() or _is_hugging_face(folder):
            return folder
    if saved:
        newest = console.quoted(saved[-1])
        raise UserError(f"{name} is an unfinished run. Name a checkpoint, such as {newest}.")
    if path.is_dir():
        return path / _only_weights(name, [child.name for child in path.iterdir()])
    if not (place := hub.split_id(name)):
        raise UserError(f"--load_model {name}: no such file or folder. Check the path.")
    repository, filename = place
    if not filename and (snapshot := _download_hugging_face(repository)):
        return snapshot
    filename = filename or _only_weights(name, hub.list_files(repository, "--load_model"))
    if found := hub.download(repository, filename, "--load_model"):
        return found
    raise UserError(f"--load_model: {repository} has no file {filename}. Check the name.")


def _is_hugging_face(folder: Path) -> bool:
    return bool(
        huggingface.read_config(folder / huggingface.CONFIG) and huggingface.weight_files(folder)
    )


def _download_hugging_face(repository: str) -> Path | None:
    fetch = functools.partial(hub.download, repository, flag="--load_model")
    if not ((config := fetch(huggingface.CONFIG)) and huggingface.read_config(config)):
        return None
    if not huggingface.weight_files(config.parent):
        for name in huggingface.WEIGHTS:
            if fetch(name) or fetch(f"{name}.index.json"):
                break
    for path in (paths := huggingface.weight_files(config.parent)):
        fetch(path.name)
    hub.download_if_offered(repository, [hf_config.GENERATION_CONFIG])
    return config.parent if paths else None


def _only_weights(name: str, filenames: list[str]) -> str:
    found = sorted(filename for filename in filenames if filename.lower().endswith(_SUFFIXES))
    if len(found) == 1:
        return found[0]
    if not found:
        raise UserError(f"{name} holds no .pth or .safetensors file. Check --load_model.")
    first = console.quoted(f"{name}/{found[0]}")
    raise UserError(
        f"{name} holds several models: {', '.join(found[:8])}. Name one, as in {first}."
    )


def _read_ours(name: str, folder: Path, base: str | None, checked: bool) -> StoredModel:
    record = files.read_versioned_json(folder / RECORD, FORMAT)
    try:
        spec, ctx_len = ModelSpec(**record["spec"]), int(record["ctx_len"])
        paths = [folder / filename for filename in record["weights"]]
        adapter = Adapter(**record["adapter"]) if "adapter" in record else None
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{folder / RECORD} is damaged. Restore it from a copy.") from None
    sums = None
    if (folder / checksums.NAME).is_file() and not checked:
        _refuse_damage(folder, [*paths, folder / RECORD])
        recorded = checksums.read(folder)
        sums = [recorded.get(path.name) or files.file_sha256(path) for path in paths]
    tokenizer = vocabulary.saved_in(folder)
    found = StoredModel(
        name,
        paths,
        {},
        spec,
        recorded=True,
        tokenizer=tokenizer,
        ctx_len=ctx_len,
        reading=record.get("reading", FIRST_READING),
        sha256=sums,
    )
    if adapter:
        adapter = dataclasses.replace(adapter, base=base or adapter.base)
        under = _read_base(name, adapter)
        return dataclasses.replace(found, adapter=adapter, weights=_read_files(paths), base=under)
    if spec.family == GPT:
        return found
    return dataclasses.replace(found, weights=keys.checked(name, _read_files(paths), spec))


def _refuse_damage(folder: Path, paths: list[Path]) -> None:
    if damage := checksums.find_damage(folder, [path.name for path in paths]):
        raise UserError(
            f"{folder} is damaged ({damage}). Use another checkpoint, or copy this one again. If "
            f"you changed it on purpose, delete its {checksums.NAME}."
        )


def read_version(name: str, wanted_hash: str | None) -> StoredModel | None:
    """The model as it was when it had that hash. Extending a run sets its earlier end aside."""
    model = read_model(name)
    earlier = (read_model(str(path)) for path in model.paths[0].parent.parent.glob("old*-final"))
    return next((m for m in itertools.chain([model], earlier) if m.hash == wanted_hash), None)


def _read_base(name: str, adapter: Adapter) -> StoredModel:
    cure = "Pass --base_model with the model that it was trained on"
    try:
        base = read_version(adapter.base, adapter.base_hash)
    except UserError as error:
        raise UserError(f"{name} is an adapter, and its base is missing: {error} {cure}.") from None
    if not base:
        raise UserError(f"{name} is an adapter for other weights than {adapter.base}. {cure}.")
    return base


def _read_lone_state(name: str, path: Path, weights: keys.Weights, base: str | None) -> StoredModel:
    if any(".lora_" in key for key in weights):
        raise UserError(f"{name} holds only LoRA weights. Name the run's folder, or a merged file.")
    if not base:
        raise UserError(f"{name} holds only a tuned state. Pass --base_model with its model.")
    under = read_model(base)
    spec = dataclasses.replace(under.spec, tuned_state=True)
    return StoredModel(
        name,
        [path],
        weights,
        spec,
        recorded=True,
        tokenizer=under.tokenizer,
        ctx_len=under.ctx_len,
        adapter=Adapter(base=base, base_hash="", rank=0, alpha=0, targets=(), state=True),
        base=under,
    )


def _read_hugging_face(name: str, folder: Path) -> StoredModel:
    paths = huggingface.weight_files(folder)
    config = huggingface.read_config(folder / huggingface.CONFIG) or {}
    tokenizer = None
    with suppress(UserError):  # then --tokenizer has to name one
        tokenizer = vocabulary.load(str(folder) if Path(name).expanduser().exists() else name)
    if config["model_type"] != "rwkv" or config.get("layer_norm_epsilon", 1e-5) != 1e-5:
        spec = huggingface.spec_of(name, folder)
        ctx_len = huggingface.default_window(spec)
        return StoredModel(
            name, paths, {}, spec, recorded=True, tokenizer=tokenizer, ctx_len=ctx_len
        )
    weights = {keys.from_transformers(key): value for key, value in _read_files(paths).items()}
    if config.get("tie_word_embeddings") and "emb.weight" in weights:
        weights.setdefault("head.weight", weights["emb.weight"])
    spec = keys.spec_of(name, weights)
    weights = keys.checked(name, weights, spec)
    return StoredModel(name, paths, weights, spec, recorded=True, tokenizer=tokenizer)


def _read_files(paths: list[Path]) -> keys.Weights:
    return {key: tensor for path in paths for key, tensor in _read_file(path).items()}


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
    return {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
