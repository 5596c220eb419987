"""A tiny random model of any architecture that transformers lists, from its default config."""

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests import served

CAUSAL = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WRAPPERS = dict(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
MAX_PARAMETERS = 30_000_000
LAYERS = 2

_SIZES = {
    served.VOCAB_SIZE: "vocab_size vocab_size_per_layer_input decoder_vocab_size "
    "encoder_hash_byte_group_vocab",
    64: "hidden_size n_embd d_model dim embed_dim emb_dim d_embed embedding_size embedding_dim "
    "word_embed_proj_dim lru_width attention_hidden_size mm_embed_dim output_dim out_hidden_size "
    "hidden_size_global input_embedding_size output_embedding_size projection_dim text_hidden_size",
    96: "intermediate_size n_inner ffn_dim d_ff dff d_inner ffn_hidden_size decoder_ffn_dim dim_ff "
    "encoder_ffn_dim intermediate_size_mlp dense_intermediate_size feed_forward_size "
    "prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank "
    "shared_intermediate_size moe_shared_expert_intermediate_size expert_intermediate_size",
    16: "head_dim d_head dim_head kv_channels global_head_dim kv_lora_rank v_head_dim swa_head_dim "
    "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim linear_head_dim "
    "index_head_dim o_lora_rank qk_head_dim mamba_d_head mamba_head_dim mamba_headdim "
    "attention_head_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size "
    "mamba_n_heads mamba_num_heads n_mamba_heads chunk_size mamba_chunk_size adapter_rank",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
    "encoder_attention_heads num_key_value_heads num_kv_heads kv_n_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_key_heads index_n_heads "
    "linear_num_value_heads linear_num_heads num_query_groups zero_expert_num "
    "num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads "
    "swa_num_key_value_heads num_global_key_value_heads",
    2: "num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers "
    "eos_token_id bos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
    128: "max_position_embeddings n_positions max_seq_len max_target_positions mamba_d_ssm",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = (
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth"),
    *("encoder_layers", "num_blocks", "num_decoder_layers", "num_encoder_layers"),
)
# Where the sizes above contradict each other, or the default config is not one that runs.
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 16, "indexer_compress_ratio": 2}
_ALTERNATING = ["linear_attention", "hybrid"] * 2
EXCEPTIONS = {
    **{kind: {"head_dim": 8} for kind in ("axk1", "deepseek_v3", "longcat_flash", "youtu")},
    "bailing_hybrid": {
        "num_expert_group": 1,
        "num_experts_per_token": 2,
        "n_group": 1,
        "topk_group": 1,
    },
    "bamba": {"attn_layer_indices": [1]},
    "emu3": {
        "vocabulary_map": {"<|extra_200|>": 5, "<image>": 6},
        "vq_config.channel_multiplier": [1, 1],
    }
    | {
        "vq_config.base_channels": 32,
        "vq_config.hidden_size": 32,
        "vq_config.attn_resolutions": [],
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [3, 3, 2],
            }
        }
    },
    "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2}
    | {"num_hidden_layers": 6, "layer_types": ["full_attention", "mlp"] * 3},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"vision_config.adapter_in_dim": 64, "vision_config.adapter_out_dim": 64}
    | {"audio_config.adapter_input_size": 64, "audio_config.adapter_output_size": 64},
    "inkling2_loop_text": {"unpadded_vocab_size": served.VOCAB_SIZE},
    "inkling2_text": {"unpadded_vocab_size": served.VOCAB_SIZE},
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {"index_layers": [], "index_num_heads": 1, "mlp_only_intermediate_size": 96},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "qwen4_exp": {f"text_config.{name}": size for name, size in _INDEXER.items()},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "hrm_text": {"num_layers_per_stack": None},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": _ALTERNATING}
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "hybrid_layer_ids": [1]},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config):
    """Every size is set: a default config may describe hundreds of billions of weights."""
    depth = next((config[name] for name in _DEPTHS if isinstance(config.get(name), int)), None)
    by_layer = {k: x for k, x in config.items() if isinstance(x, list) and len(x) == depth}
    # One layer of each kind, and at least two.
    kinds = {repr([x[n] for x in by_layer.values()]): n for n in reversed(range(depth or 0))}
    kept = sorted(kinds.values())[:4]
    kept = sorted({*kept, *range(min(LAYERS, depth or 0))}) if len(kept) < LAYERS else kept
    new = {}
    for name, value in config.items():
        if name in by_layer:
            value = [value[n] for n in kept]
        if name in _DEPTHS and isinstance(value, int):
            value = len(kept)
        elif name in SIZES and isinstance(value, list) and name in by_layer:
            value = [SIZES[name]] * len(value)
        elif name in SIZES and (isinstance(value, int) or name in _NEEDED):
            value = SIZES[name]
        elif name == "per_layer_config" and value:
            value = {kept.index(int(n)): _shrunk(x) for n, x in value.items() if int(n) in kept}
        elif isinstance(value, dict) and name.endswith("config"):
            value = _shrunk(value)
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            value = served.VOCAB_SIZE - 1
        new[name] = value
    return new | ({"is_decoder": True} if "is_decoder" in new else {})


_NEEDED = (
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "vocab_size",
)


def config_of(kind):
    default = transformers.AutoConfig.for_model(kind)
    options = _shrunk(default.to_dict())
    for name, value in EXCEPTIONS.get(kind, {}).items():
        *parts, last = name.split(".")
        (options[parts[0]] if parts else options)[last] = value
    options.pop("model_type", None)
    return type(default)(**options)


def write(folder, kind):
    """With a tokenizer. Returns the model."""
    config = config_of(kind)
    auto = transformers.AutoModelForCausalLM
    if kind in WRAPPERS:  # as they are published
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        count = auto.from_config(config_of(kind)).num_parameters()
    assert count <= MAX_PARAMETERS, f"it still has {count:,} weights"
    torch.manual_seed(0)
    model = auto.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
        for name, buffer in model.named_buffers():  # so that losing one would show
            if name in model.state_dict() and buffer.is_floating_point() and buffer.ndim < 2:
                buffer += 0.05 * torch.rand_like(buffer)
        assert model(input_ids=torch.arange(3, 15)[None], use_cache=False).logits.isfinite().all()
    model.save_pretrained(folder)
    served.write_tokenizer(folder, tokenizer_class="PreTrainedTokenizerFast")
    return model
