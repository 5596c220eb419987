"""GPT-style models: any causal language model of transformers, behind our interface."""

import copy
import dataclasses
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rwkvtrain.base import console, files, hardware
from rwkvtrain.base.errors import UserError
from rwkvtrain.config.sections import ModelConfig, RuntimeConfig
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.models.family import BlockCost, Family
from rwkvtrain.models.hf import (
    config_files,
    first_forward,
    hub_kernels,
    llama_fusions,
    long_rope,
    packed_attention,
    pretrained,
)
from rwkvtrain.models.hf.config_files import CONFIG, GENERATION_CONFIG
from rwkvtrain.models.hf.folders import WEIGHTS
from rwkvtrain.models.hf.gpt_kernels import portable_kernels
from rwkvtrain.models.interface import Model, Output
from rwkvtrain.models.spec import GPT, ModelSpec, new_head_size
from rwkvtrain.ops import choice
from rwkvtrain.ops.backend import Backend, Packing

_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # by model and transformers version
_INSIDE_AN_ADAPTER = re.compile(r"\.(lora_|base_layer|parametrizations)")

GPT_FAMILY = Family(
    GPT,
    # The rest of its activations is read off its layers.
    cost=BlockCost(fp32_vectors=2, compute_vectors=0, launches=60),
    # These models are not trained with the penalty, and it would undo what they know.
    defaults={"logit_penalty": 0.0},
    is_recurrent=False,
    hub_tags=(),
    not_in_pth="A .pth holds RWKV models only. For this one, name a folder or a .safetensors file "
    "as --output.",
    not_in_gguf="Only RWKV-6 and 7 are written as GGUF. Export this model to a folder, and run "
    "llama.cpp's `convert_hf_to_gguf.py FOLDER --outfile model.gguf` on that.",
)


class HuggingFaceModel(Model):
    needs_packing_check = True

    def __init__(self, spec: ModelSpec, inner: Any, folder: Path | None = None) -> None:
        super().__init__(spec)
        self.inner = inner
        self._fusions = llama_fusions.Fusions()
        # It reads the tokens back from the device, to warn of padding that we never score.
        inner.base_model.warn_if_padding_and_no_attention_mask = _say_nothing
        self._config = config_files.read(folder / CONFIG) if folder else {}
        self._generation_config = config_files.read(folder / GENERATION_CONFIG) if folder else {}
        if not self._generation_config:
            names, text = ("bos_token_id", "eos_token_id"), inner.config.get_text_config()
            self._generation_config = {name: getattr(text, name, None) for name in names}
        self.end_tokens = frozenset(config_files.end_tokens(self._generation_config))
        self._processor_files = {
            name: (folder / name).read_bytes()
            for name in config_files.PROCESSOR_FILES
            if folder and (folder / name).is_file() and not self._is_unwrapped
        }
        self._trial = (
            first_forward.Trial()
            if inner.device.type == "meta"
            else first_forward.run(inner.eval())
        )
        self.has_linear_lm_head = self._trial.has_linear_lm_head
        self.mean_logit = self._trial.mean_logit
        self.attention_score = self._trial.attention_score
        if not self.has_linear_lm_head:
            console.say_once(
                "This model alters its logits, so the loss holds a whole batch of them"
            )
        for name in self._parts_without_text():
            inner.get_submodule(name).requires_grad_(False)
        # As they came: an engine may round them, and transformers wants them back.
        state = inner.state_dict(keep_vars=True)
        trained = {x.data_ptr() for x in state.values() if x.requires_grad}
        self._fixed = {name: x.detach() for name, x in state.items() if x.data_ptr() not in trained}
        text_config = inner.config.get_text_config()
        self.attention_heads = getattr(text_config, "num_attention_heads", 0)
        if heads := self.attention_heads:
            key_heads = getattr(text_config, "num_key_value_heads", None) or heads
            head_size = getattr(text_config, "head_dim", None) or spec.n_embd // heads
            self.cached_numel = 2 * spec.n_layer * key_heads * head_size
        self.has_fused_attention = text_config._attn_implementation != "eager"
        self.rope_switch = long_rope.original_length(inner.config)
        self.train()

    @classmethod
    def from_folder(cls, spec: ModelSpec, folder: Path) -> "HuggingFaceModel":
        """In the files' own type, and mapped from them."""
        with pretrained.explained(folder), hub_kernels.downloads_refused():
            config = pretrained.config_in(folder)
            inner, found = pretrained.auto_class(config).from_pretrained(
                folder,
                config=config,
                dtype="auto",
                trust_remote_code=False,
                use_kernels=False,
                output_loading_info=True,
            )
        if missing := sorted(found["missing_keys"]):
            raise UserError(
                f"{folder} lacks weights: {', '.join(missing[:4])} ({len(missing)} in all). Use a "
                "complete causal language model."
            )
        with pretrained.explained(folder):
            model = cls(spec, inner, folder)
        if not model._trial.is_causal:
            raise UserError(
                f"{folder} is not a causal language model: its tokens see those after them, so it "
                "would learn to copy. Use a model that was trained to predict the next token."
            )
        return model

    @classmethod
    def from_config(cls, spec: ModelSpec, folder: Path) -> "HuggingFaceModel":
        """Without its weights; for the meta device."""
        with pretrained.explained(folder), hub_kernels.downloads_refused():
            config = pretrained.config_in(folder)
            inner = pretrained.auto_class(config).from_config(config, trust_remote_code=False)
            return cls(spec, inner)

    @classmethod
    def from_scratch(cls, spec: ModelSpec, asked: ModelConfig) -> "HuggingFaceModel":
        """GPT-2's architecture and initialisation."""
        from transformers import GPT2Config, GPT2LMHeadModel

        config = GPT2Config(
            vocab_size=spec.vocab_size,
            n_positions=spec.positions,
            n_embd=spec.n_embd,
            n_layer=spec.n_layer,
            n_head=spec.n_embd // new_head_size(asked),
            activation_function="gelu_pytorch_tanh",  # GPT-2's function, as one kernel
            bos_token_id=None,
            eos_token_id=None,
        )
        torch.manual_seed(asked.seed)
        return cls(spec, GPT2LMHeadModel(config))

    @property
    def head(self) -> nn.Linear:  # type: ignore[override]
        return self.inner.get_output_embeddings()

    @property
    def architecture(self) -> str:
        return type(self.inner).__name__

    @property
    def embedding(self) -> nn.Embedding:
        return self.inner.get_input_embeddings()

    @property
    def _is_unwrapped(self) -> bool:
        """Whether transformers has taken only the language model out of a larger one."""
        return (
            "text_config" in self._config
            and self.inner.config is self.inner.config.get_text_config()
        )

    def _parts_without_text(self) -> list[str]:
        """Such as a vision tower: the parts beside the language model that a text never reaches."""
        if self.inner.config is self.inner.config.get_text_config():
            return []
        parts = {name: part for name, part in self.inner.named_modules() if name.count(".") <= 1}
        idle = [
            name
            for name, part in parts.items()
            if all(inner in self._trial.idle for inner, _ in part.named_modules(prefix=name))
            and any(weight is not self.embedding.weight for weight in part.parameters())
        ]
        return [name for name in idle if name.rpartition(".")[0] not in idle]

    def left_out(self) -> list[str]:
        if not self._is_unwrapped:
            return []
        parts = [key.removesuffix("_config") for key in self._config if key.endswith("_config")]
        others = " and ".join(part for part in parts if part != "text") or "other"
        return [f"the base's {others} weights: only its language model is loaded"]

    def not_trained(self) -> list[str]:
        found = [f"{name}, which no text reaches" for name in self._parts_without_text()]
        experts = [
            x for name, x in self.inner.named_parameters() if "experts" in name and x.ndim == 3
        ]
        if frozen := sum(x.numel() for x in experts if not x.requires_grad):
            found.append(f"the experts ({frozen:,} weights), which are fused and take no LoRA")
        if getattr(self.inner.config.get_text_config(), "router_aux_loss_coef", None):
            found.append("the routers' balance: their auxiliary loss is not added")
        return found

    def why_no_lora(self, name: str) -> str | None:
        if self.inner.config.model_type in _MAMBA_TYPES and name.endswith(".out_proj"):
            return "peft allows none on it, since Mamba's kernels read its weight directly"
        if name in self._trial.giving_more:
            return "it is more than a matrix product"
        if name in self._trial.idle and "expert" not in name:  # few experts get the trial's tokens
            return "no text passes through it, or the model reads its weight directly"
        return None

    def set_spec(self, spec: ModelSpec) -> None:
        super().set_spec(spec)
        self.inner.config.get_text_config().vocab_size = spec.vocab_size
        if self._config:
            (self._config.get("text_config") or self._config)["vocab_size"] = spec.vocab_size

    @property
    def network(self) -> nn.Module:
        return self.inner

    def configure(self, runtime: RuntimeConfig) -> None:
        for module in list(self.inner.modules()):
            if isinstance(module, nn.Dropout):
                module.p = runtime.dropout
            for name, value in list(vars(module).items()):
                if "dropout" in name and isinstance(value, float):
                    setattr(module, name, runtime.dropout)
            # The same function, in one kernel instead of eight that each keep their input.
            for name, child in module.named_children():
                if type(child).__name__ == "NewGELUActivation":
                    setattr(module, name, nn.GELU("tanh"))
        super().configure(runtime)
        if runtime.grad_cp:
            enable = getattr(self.inner, "activation_checkpointing_enable", None)  # the newer name
            options = {"use_reentrant": False, "preserve_rng_state": bool(runtime.dropout)}
            with pretrained.explained("--grad_cp"):
                (enable or self.inner.gradient_checkpointing_enable)(options)

    def fuse(self, backend: Backend, device: torch.device, dtype: torch.dtype) -> list[str]:
        self._fusions = llama_fusions.apply(self.inner, backend)
        in_use = self._fusions.ops_in_use
        if self._lora_dropouts:
            in_use = dataclasses.replace(in_use, names=(*in_use.names, "dropout"))
        self.ops_in_use = in_use
        choice.choose(backend.name, self.t_max, device, dtype, in_use)  # for its self-check
        return self._fusions.names

    def why_packing_unsupported(self) -> str | None:
        return packed_attention.why_unsupported(self.inner)

    def may_generate_together(self, longest: int) -> bool:
        """Whether texts of up to that length get in a left-padded batch what each gets alone."""
        limits = (
            self.spec.positions,  # beyond which only a lone text's window can slide
            self.rope_switch,
            packed_attention.unscaled_places(self.inner.config),
        )
        return not any(0 < limit < longest for limit in limits)

    def packing_check_lengths(self, longest: int) -> list[int]:
        beyond_windows = packed_attention.length_beyond_windows(self.inner.config, longest)
        return [*super().packing_check_lengths(longest), *beyond_windows]

    @contextmanager
    def library_patches(self) -> Iterator[None]:
        with portable_kernels(), self._fusions.patches():
            yield

    def compile_blocks(self) -> None:
        """They share one compiled program, which is far quicker to build than the whole model."""
        console.say("The blocks are compiled on first use, which may take a minute")
        stacks = [module for module in self.inner.modules() if isinstance(module, nn.ModuleList)]
        blocks = next((stack for stack in stacks if len(stack) == self.spec.n_layer), None)
        if blocks is None:
            raise UserError("--compile finds no list of blocks in this model. Drop it.")
        for block in blocks:
            block.forward = torch.compile(block.forward)
        self.is_compiled = True

    def outermost_layers(self) -> list[nn.Module]:
        return [self.inner, self.inner.base_model]

    def widenable_layers(self) -> dict[str, nn.Module]:
        """A LoRA counts as one layer with its base."""
        outermost = self.outermost_layers()
        return {
            name: layer
            for name, layer in self.inner.named_modules()
            if layer not in outermost and not _INSIDE_AN_ADAPTER.search(name)
        }

    def is_matmul_weight(self, name: str) -> bool:
        # The routers of a mixture of experts often leave autocast, and work in fp32.
        return super().is_matmul_weight(name) and not {"gate", "router"} & {*name.split(".")}

    def rows_in(self, state: Any) -> list[int]:
        if not hasattr(state, "layers"):
            return []
        keys = [getattr(layer, "keys", None) for layer in state.layers]
        if rows := next((len(x) for x in keys if isinstance(x, Tensor)), 0):
            return [state.get_seq_length()] * rows
        return [1]  # a recurrent state, as Mamba's

    def hidden(
        self,
        tokens: Tensor,
        state: Any = None,
        dropout_seeds: Tensor | None = None,
        packing: Packing | None = None,
        lengths: Tensor | None = None,
    ) -> tuple[Tensor, None]:
        hidden = self._run(self.inner.base_model, tokens, dropout_seeds, packing, lengths)
        return self._as_the_head_takes(hidden, hardware.autocast_dtype(hidden)), None

    def logits(
        self,
        tokens: Tensor,
        dropout_seeds: Tensor | None = None,
        packing: Packing | None = None,
        lengths: Tensor | None = None,
    ) -> Tensor:
        return self._run(self.inner, tokens, dropout_seeds, packing, lengths)

    def _run(
        self,
        module: Any,
        tokens: Tensor,
        dropout_seeds: Tensor | None,
        packing: Packing | None,
        lengths: Tensor | None,
    ) -> Tensor:
        """The logits of the whole model, or the hidden states of its base."""
        if shared := packing.shared if packing else None:
            tokens = shared.once(tokens)
        if self._lora_dropouts:
            backend = self.forward_context(self.embedding.weight).backend
            self._start_dropout(dropout_seeds, backend, tokens.device)
        with (
            self.library_patches(),
            long_rope.by_sequence(self.inner, self.rope_switch, packing, lengths),
            packed_attention.arguments_for(packing) as arguments,
        ):
            outputs = module(input_ids=tokens, use_cache=False, **arguments)
        output = outputs.logits if module is self.inner else outputs[0]
        return shared.repeated(output) if shared else output

    def _predict(self, tokens: Tensor, state: Any, last_only: bool) -> Output:
        if state is not None and not last_only:  # transformers extends its cache in place
            with torch.no_grad():
                state = _copied(state)
        known = inspect.signature(self.inner.forward).parameters
        name = next((name for name in _CACHE_NAMES if name in known), _CACHE_NAMES[-1])
        with portable_kernels():
            output = self.inner(input_ids=tokens, use_cache=True, **{name: state})
        return Output(output.logits[:, -1:] if last_only else output.logits, output.get(name))

    def write_configs(self, folder: Path, dtype: torch.dtype, tokenizer: Tokenizer | None) -> None:
        files.write_json(
            folder / CONFIG, config_files.model_config(self.inner, self._config, dtype)
        )
        generation = config_files.generation_config(self._generation_config, tokenizer)
        files.write_json(folder / GENERATION_CONFIG, generation)
        for name, content in self._processor_files.items():
            (folder / name).write_bytes(content)

    def fixed_tensors(self) -> dict[str, Tensor]:
        return self._fixed

    def write_index(self, folder: Path, shards: dict[str, Any]) -> None:
        """With this and the configs, `from_pretrained` opens our folders too."""
        if len(shards) > 1:
            weight_map = {key: name for name, keys in shards.items() for key in keys}
            index = {"metadata": {}, "weight_map": weight_map}
            files.write_json(folder / f"{WEIGHTS[0]}.index.json", index)


def _say_nothing(*_: object) -> None:
    pass


def _copied(cache: Any) -> Any:
    """A deep copy that shares the tensors of an attention cache, which are never overwritten."""
    layers = getattr(cache, "layers", ())
    tensors = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    copies = {id(tensor): tensor for tensor in tensors}
    # A recurrent state is overwritten, and torch would copy none that has a gradient.
    for tensor in tree_leaves([vars(layer) for layer in layers]):
        if isinstance(tensor, Tensor) and id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().clone()
    return copy.deepcopy(cache, copies)
