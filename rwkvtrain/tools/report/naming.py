"""What to call a run's model."""

import re
from contextlib import suppress
from pathlib import Path

from rwkvtrain.base import files
from rwkvtrain.base.errors import UserError
from rwkvtrain.base.run_record import RunRecord

_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$")
_ARCHITECTURE = re.compile(r'"architectures":\s*\[\s*"(\w+?)(ForCausalLM|LMHeadModel)"')


def model_name(settings: dict[str, str], run: RunRecord) -> str:
    """As in `EleutherAI/pythia-70m (GPTNeoX 6 × 512) + LoRA 8`, or `RWKV-7 4 × 256` if new."""
    family, base = settings.get("model_type", ""), settings.get("load_model", "")
    if family == "GPT" and base:  # the flag's word for every model of transformers
        family = _architecture([run.final, *map(run.checkpoint, run.steps()), _folder(base)])
    size = [settings[name] for name in ("n_layer", "n_embd") if name in settings]
    name = f"{family} {' × '.join(size)}".strip()
    if base:
        name = f"{_short(base)} ({name})" if name else _short(base)
    if settings.get("lora_rank", "0") != "0":
        name += f" + LoRA {settings['lora_rank']}"
    if settings.get("tune_state") == "true":
        name += " + state"
    return name


def _short(base: str) -> str:
    """config.yaml holds a path in full, and a Hub id as it was typed."""
    if not Path(base).is_absolute():
        return base
    if cached := _HUB_CACHE.search(base):
        return "/".join(cached.groups())
    path = Path(re.sub(r"\.(pth|safetensors)$", "", base))
    if (run := RunRecord.holding(path)).path != path:
        return run.path.name if path == run.final else f"{run.path.name}/{path.name}"
    says_little = path.name in ("model", "adapter") or path.name.startswith("step-")
    return f"{path.parent.name}/{path.name}" if says_little else path.name


def _folder(base: str) -> Path:
    """For a Hub id, its download, if this machine has it."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # it is no Hub id
        if isinstance(config := try_to_load_from_cache(base, "config.json"), str):
            return Path(config).parent
    return Path(base)


def _architecture(folders: list[Path]) -> str:
    """Empty for an adapter whose base is not at hand."""
    for folder in folders:
        try:
            if found := _ARCHITECTURE.search(files.read_small_text(folder / "config.json")):
                return found[1]
        except UserError:
            continue
    return ""
