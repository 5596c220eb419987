import torch

import rwkvtrain
from rwkvtrain.config.settings import Settings
from rwkvtrain.models.families import new_spec
from rwkvtrain.models.stack import LanguageModel
from tests.models.live import random_tokens

TOKENS = random_tokens(1, 12)
# For a run on a loaded model. Kernels take long to compile for each new head size.
ON_A_BASE = {"n_layer": None, "n_embd": None, "kernel": "reference", "max_steps": 3}


def with_heads(path, model_type="RWKV-7", head_size=64, heads=2, vocab_size=256):
    """A .pth in which no weight is zero, with heads of a size that other programs take."""
    sizes = {"n_layer": 2, "n_embd": heads * head_size, "head_size": head_size}
    spec = new_spec(Settings(model_type=model_type, **sizes).model, vocab_size)
    weights = LanguageModel.from_scratch(spec, seed=0).state_dict()
    torch.save({key: x + 0.05 * torch.randn_like(x) for key, x in weights.items()}, path)
    return path


@torch.no_grad()
def logits_of(source, tokens=TOKENS, **options):
    return rwkvtrain.load_model(source, kernel="reference", **options)(tokens).logits


def assert_close(found, expected, atol=1e-4):
    torch.testing.assert_close(found, expected, atol=atol, rtol=0)
