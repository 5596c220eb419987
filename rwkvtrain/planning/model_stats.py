"""The counts that a model's cost follows from. The model may be on the meta device."""

from dataclasses import dataclass, replace

import torch

from rwkvtrain.engine.packing import of_the_teacher
from rwkvtrain.models.adapters import quantization
from rwkvtrain.models.adapters.nf4 import Nf4Linear
from rwkvtrain.models.families import family_of
from rwkvtrain.models.hf import llama_fusions
from rwkvtrain.models.interface import Model
from rwkvtrain.models.linear import is_linear, matrix_of
from rwkvtrain.models.spec import ModelSpec


@dataclass(frozen=True)
class ModelStats:
    spec: ModelSpec
    parameters: int
    trainable_numel: int
    quantized: int  # of the parameters
    largest_quantized: int
    is_adapted: bool
    extended_embedding_numel: (
        int  # numbers of the frozen tables that have trained rows, for added tokens
    )
    block_matrices: tuple[torch.Size, ...]  # those that are trained
    lora_inputs: float  # numbers per token and block
    largest_tensor: int
    matmul_params: int  # weights that each token is multiplied with
    trainable_matmul_params: int
    fp32_activations: float  # numbers per token and block
    compute_activations: float
    saved_lerps: int  # further ones, only in 16 bits
    fusable_activations: float  # the compute activations that llama_fusions.py does not keep
    launches: int
    recurrence_flops: int  # per token
    attention_heads: int
    cached_numel: int  # keys and values, for each token that is decoded
    fused_attention: bool
    has_linear_lm_head: bool
    why_packing_unsupported: str | None
    has_tied_head: bool
    mean_logit: float
    attention_score: float
    teacher: "ModelStats | None" = None

    def with_teacher(self, model: Model) -> "ModelStats":
        teacher = ModelStats.of(model)
        why_not = self.why_packing_unsupported or of_the_teacher(teacher.why_packing_unsupported)
        return replace(self, teacher=teacher, why_packing_unsupported=why_not)

    @classmethod
    def of(cls, model: Model) -> "ModelStats":
        spec, sizes = model.spec, [parameter.numel() for parameter in model.parameters()]
        matrices = matrices_of(model)
        block = family_of(spec).cost
        in_compute_dtype: float = (
            block.compute_vectors * spec.n_embd + spec.n_ffn + sum(spec.low_rank_dims)
        )
        if not family_of(spec).is_native:
            in_compute_dtype = (
                _linear_activations(model) / spec.n_layer - block.fp32_vectors * spec.n_embd
            )
        saves_pair = model.saves_lerp_pairs and family_of(spec).channel_mix_lerps == 2
        adapted = 2 if model.adapter and model.adapter.rank else 1
        has_new_embeddings = model.adapter and model.adapter.new_ids
        in_four_bits = [layer for layer in model.modules() if isinstance(layer, Nf4Linear)]
        shapes = {name: weight.shape for name, weight in model.trained_block_matrices().items()}
        lora_inputs = sum(shape[1] for name, shape in shapes.items() if ".lora_A." in name)
        return cls(
            spec=spec,
            parameters=quantization.weight_count(model),
            quantized=quantization.quantized_count(model),
            largest_quantized=max((layer.shape.numel() for layer in in_four_bits), default=0),
            is_adapted=model.adapter is not None,
            extended_embedding_numel=2 * spec.vocab_size * spec.n_embd if has_new_embeddings else 0,
            block_matrices=tuple(shapes.values()),
            lora_inputs=lora_inputs / spec.n_layer,
            trainable_numel=sum(
                parameter.numel() for parameter in model.trainable_parameters().values()
            ),
            largest_tensor=max(sizes),
            matmul_params=sum(matrix.numel() for matrix in matrices),
            trainable_matmul_params=sum(m.numel() for m in matrices if m.requires_grad),
            fp32_activations=block.fp32_vectors * spec.n_embd,
            compute_activations=in_compute_dtype,
            saved_lerps=2 * spec.n_embd if saves_pair else 0,
            fusable_activations=_fusable_activations(model),
            launches=(block.launches * adapted * spec.n_layer) + 70,
            recurrence_flops=block.recurrence_flops * spec.n_layer * spec.n_att * spec.head_size,
            attention_heads=model.attention_heads,
            cached_numel=model.cached_numel,
            fused_attention=model.has_fused_attention,
            has_linear_lm_head=model.has_linear_lm_head,
            why_packing_unsupported=model.why_packing_unsupported(),
            has_tied_head=model.head.weight is model.embedding.weight,
            mean_logit=model.mean_logit,
            attention_score=model.attention_score,
        )


def matrices_of(model: Model) -> list[torch.Tensor]:
    """Every matrix that the tokens are multiplied with, as (outputs, inputs)."""
    found = [matrix_of(layer) for layer in model.modules() if is_linear(layer)]
    for name, parameter in model.named_parameters():
        if model.is_low_rank_weight(name):
            found += parameter.view(-1, *parameter.shape[-2:]).mT.unbind()
    return found


def _fusable_activations(model: Model) -> float:
    """The activation's output, and the norms' and the rotation's intermediate results."""
    if not llama_fusions.has_candidates(model.network):
        return 0
    gates = (layer for name, layer in model.linear_layers().items() if name.endswith("gate_proj"))
    return (
        sum(len(matrix_of(gate)) for gate in gates) / model.spec.n_layer + 1.5 * model.spec.n_embd
    )


def _linear_activations(model: Model) -> int:
    """A transformer saves about each linear layer's input and output, and a gate's twice."""
    total = 0
    for name, layer in model.linear_layers().items():
        outputs, inputs = matrix_of(layer).shape
        total += inputs + outputs * (2 if name.endswith("gate_proj") else 1)
    return total
