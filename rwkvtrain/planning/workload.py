"""The counts that a model's cost follows from. The model may be on the meta device."""

from dataclasses import dataclass

from torch import nn

from rwkvtrain.models.families import family_of
from rwkvtrain.models.huggingface import HuggingFaceModel
from rwkvtrain.models.interface import Model
from rwkvtrain.models.spec import ModelSpec


@dataclass(frozen=True)
class Workload:
    spec: ModelSpec
    parameters: int
    trained: int
    largest_tensor: int
    multiplied: int  # weights that each token is multiplied with
    multiplied_and_trained: int
    kept_wide: float  # numbers per token and block
    kept_narrow: float
    launches: int
    recurrence_flops: int  # per token
    attention_heads: int
    fused_attention: bool
    plain_head: bool

    @classmethod
    def of(cls, model: Model) -> "Workload":
        spec, sizes = model.spec, [parameter.numel() for parameter in model.parameters()]
        matrices = model.matrices()
        block = family_of(spec).cost
        narrow: float = block.narrow_vectors * spec.n_embd + spec.n_ffn + sum(spec.ranks)
        heads, fused = 0, True
        if isinstance(model, HuggingFaceModel):
            config = model.inner.config.get_text_config()
            heads = getattr(config, "num_attention_heads", 0)
            fused = config._attn_implementation != "eager"
            narrow = _edges(model) / spec.n_layer - block.fp32_vectors * spec.n_embd
        adapted = 2 if model.adapter and model.adapter.rank else 1
        return cls(
            spec=spec,
            parameters=sum(sizes),
            trained=sum(parameter.numel() for parameter in model.trained().values()),
            largest_tensor=max(sizes),
            multiplied=sum(matrix.numel() for matrix in matrices),
            multiplied_and_trained=sum(m.numel() for m in matrices if m.requires_grad),
            kept_wide=block.fp32_vectors * spec.n_embd,
            kept_narrow=narrow,
            launches=(block.launches * adapted * spec.n_layer) + 70,
            recurrence_flops=block.recurrence_flops * spec.n_layer * spec.n_att * spec.head_size,
            attention_heads=heads,
            fused_attention=fused,
            plain_head=model.plain_head,
        )


def _edges(model: HuggingFaceModel) -> int:
    """A transformer keeps about each linear layer's input and output, and a gate's twice."""
    total = 0
    for name, layer in model.linear_layers().items():
        total += sum(layer.weight.shape)
        if isinstance(layer, nn.Linear) and name.endswith("gate_proj"):
            total += layer.out_features
    return total
