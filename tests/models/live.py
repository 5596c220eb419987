import torch

from rwkvtrain.config.settings import Settings
from rwkvtrain.models.families import new_spec
from rwkvtrain.models.stack import LanguageModel


def live_model(model_type="RWKV-4", vocab_size=256, n_layer=2, n_embd=16):
    """A small model in which no weight is zero, and neurons fire."""
    settings = Settings(model_type=model_type, n_layer=n_layer, n_embd=n_embd, head_size=8)
    model = LanguageModel.from_scratch(new_spec(settings.model, vocab_size), seed=0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return model


def random_tokens(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
