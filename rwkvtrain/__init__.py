"""Fine-tune RWKV, SpikeGPT and GPT-style language models.

The public API is `rwkvtrain.load_model` and `rwkvtrain.finetune.run`. All else is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rwkvtrain.inference.model_loading import load_model

__version__ = "0.1.0"
__all__ = ["load_model"]


def __getattr__(name: str) -> Any:
    # Imported on demand, so that `--help` does not wait for torch.
    if name == "load_model":
        return importlib.import_module("rwkvtrain.inference.model_loading").load_model
    if name == "finetune":
        return importlib.import_module("rwkvtrain.finetune")
    raise AttributeError(f"module 'rwkvtrain' has no attribute {name!r}")
