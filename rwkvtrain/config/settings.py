"""Every setting of every command. A flag means the same wherever it is accepted."""

import dataclasses
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rwkvtrain.base import files
from rwkvtrain.config import values
from rwkvtrain.config.values import integer, number, one_of, switch

MODEL_TYPES: tuple[str, ...] = ("RWKV", "RWKV-4", "RWKV-ffnPre", "SpikeGPT", "SpikeGPT-ffnPre")
MODEL_TYPES += ("RWKV-5", "RWKV-6", "RWKV-7", "GPT")
SCHEDULES = ("cosine", "linear", "exponential", "constant", "wsd")
BENCH_PARTS = ("kernels", "steps", "contexts", "memory")
LATEST = "latest"
AUTO_BATCH = 0
# How data becomes tokens. A run keeps the reading that it began with; see docs/formats.md.
FIRST_READING, READING = 1, 2

# Of each set, one may be given. A flag displaces a recipe's other choice.
ALTERNATIVES = (
    ("n_epoch", "passes", "max_tokens", "max_steps"),
    ("warmup_tokens", "warmup_steps"),
    ("valid_file", "valid_fraction"),
)


def default_lr_final(lr_init: float) -> float:
    return float(f"{lr_init / 10:.12g}")


@dataclass(frozen=True)
class Flag:
    group: str
    parse: Callable[[str], object]
    help: str
    metavar: str = "N"
    aliases: tuple[str, ...] = ()
    many: bool = False
    bare: str | None = None  # the value when the flag stands alone
    per_launch: bool = False  # it describes a machine or a launch, and not the run


def _flag(
    group: str, default: object, parse: Callable[[str], object], text: str, **more: Any
) -> Any:
    return field(default=default, metadata={"flag": Flag(group, parse, text, **more)})


def _sources(group: str, text: str) -> Any:
    return _flag(group, (), values.name, text, metavar="SOURCE", many=True)


def _name(group: str, default: str | None, metavar: str, text: str, **more: Any) -> Any:
    return _flag(group, default, values.name, text, metavar=metavar, **more)


def _choice(
    group: str, default: str | None, choices: tuple[str, ...], text: str, **more: Any
) -> Any:
    return _flag(group, default, one_of(*choices), text, metavar="|".join(choices), **more)


def _switch(group: str, text: str, **more: Any) -> Any:
    return _flag(group, False, switch, text, metavar="BOOL", bare="true", **more)


@dataclass(frozen=True)
class Settings:
    # fmt: off
    data_file: tuple[str, ...] = _sources("data",
        "Files, folders, globs, a .bin/.idx prefix, or a named set such as wikitext-2:train.")
    valid_file: tuple[str, ...] = _sources("data", "Held-out data, scored during training.")
    test_file: tuple[str, ...] = _sources("data", "Held-out data, scored once at the end.")
    valid_fraction: float | None = _flag("data", None, number(positive=True, below=1),
        "Hold out this share of each file of --data_file, in place of --valid_file.", metavar="X")
    tokenizer: str | None = _name("data", None, "NAME|FILE",
        "bytes, char, neox, world, bpe (learned from the data), a tokenizer.json or vocab.json, "
        "a folder or a Hub id. Default: the model's or the data's own, else bytes.")
    vocab_size: int | None = _flag("data", None, integer(2, 2**24),
        "Size of a new bpe tokenizer (default 16384), or a new model's padded vocabulary.")
    encoding: str | None = _flag("data", None, values.encoding,
        "Default: UTF-8, or what a BOM says; every line end becomes LF. raw keeps every byte.",
        metavar="NAME")
    doc_separator: str | None = _flag("data", None, str,
        "A line that ends a document in a text file; '' means a blank line.", metavar="LINE")
    text_key: str | None = _name("data", None, "FIELD",
        "The JSONL, JSON, CSV or Parquet field to read. Default: text, or a chat form.")
    cache_dir: str | None = _name("data", None, "DIR",
        "Where token caches and named sets live. Default: ~/.cache/rwkvtrain.", per_launch=True)

    load_model: str | None = _name("model", None, "MODEL",
        "A .pth or .safetensors file, a run, a checkpoint, a Hugging Face folder or a Hub id.")
    base_model: str | None = _name("model", None, "MODEL",
        "The model under an adapter's run or a tuned state. Default: where it was in training.",
        per_launch=True)
    model_type: str | None = _choice("model", None, MODEL_TYPES,
        "Default, and plain RWKV: RWKV-4 from scratch; with --load_model, the file decides.")
    spike_embedding: str | None = _choice("model", None, ("binary", "real"),
        "SpikeGPT's embedding. Default: binary from scratch, else whichever scores best.")
    n_layer: int = _flag("model", 6, integer(1, 1024), "Blocks in a new model.")
    n_embd: int = _flag("model", 512, integer(2, 65536), "Width of a new model.")
    head_size: int | None = _flag("model", None, integer(8, 128),
        "Channels per head in a new RWKV-5, 6 or 7 or GPT. Default: 64.")
    ctx_len: int = _flag("model", 1024, integer(1, 2**24),
        "Tokens in a window. A model trained here brings its own default.")

    lora_rank: int = _flag("adapter", 0, integer(0, 4096), "Train LoRA weights of this rank only.")
    lora_alpha: float | None = _flag("adapter", None, number(positive=True),
        "LoRA's changes are scaled by this over the rank. Default: twice the rank.", metavar="X")
    lora_targets: tuple[str, ...] = _flag("adapter", (), values.name,
        "Layers to adapt, such as att.key. Default: all linear ones but the head.",
        metavar="NAME", many=True)
    tune_state: bool = _switch("adapter", "Train only the initial state of RWKV-5, 6 or 7.")

    batch_size: int = _flag("batch", 4, values.batch_size,
        "Windows per process at a time; auto is the most that fit.", metavar="N|auto",
        aliases=("micro_bsz",), per_launch=True)

    device: str = _choice("device", "auto", ("auto", "cuda", "cpu"), "Where the model runs.",
        per_launch=True)
    precision: str = _choice("device", "auto", ("auto", "fp32", "fp16", "bf16"),
        "auto trains in bf16 from sm_80, fp16 on sm_70 and sm_75, else fp32. "
        "It evaluates and generates in fp32.", per_launch=True)
    kernel: str = _choice("device", "auto", ("auto", "cuda", "cpu", "reference"),
        "auto takes the best that works; a named backend fails rather than falls back.",
        per_launch=True)
    t_max: int = _flag("device", 1024, integer(1, 2**24),
        "Most time steps in one CUDA launch. Longer windows run as several.", aliases=("T_MAX",),
        per_launch=True)

    n_epoch: int | None = _flag("length", None, integer(), "Mini-epochs to train.")
    epoch_length_fixed: int | None = _flag("length", None, integer(),
        "Windows in a mini-epoch over all processes, rounded up to whole steps. Default: a pass.")
    passes: float | None = _flag("length", None, number(positive=True),
        "Passes over the data. With no length given, a run is one pass, or one mini-epoch if "
        "--epoch_length_fixed is set.", metavar="X")
    max_tokens: int | None = _flag("length", None, integer(), "Tokens to train on, in all.")
    max_steps: int | None = _flag("length", None, integer(), "Optimizer steps to take, in all.")

    lr_init: float = _flag("optimizer", 6e-4, number(),
        "Peak learning rate. With --load_model the default is 3e-05; "
        "for LoRA 2e-04; for a state 0.01.", metavar="X")
    lr_final: float | None = _flag("optimizer", None, number(),
        "Rate on the last step. Default: a tenth of --lr_init.", metavar="X")
    warmup_tokens: int | None = _flag("optimizer", None, integer(0),
        "Length of the linear warm-up, over all processes. Default: none.")
    warmup_steps: int | None = _flag("optimizer", None, integer(0), "The same, in steps.")
    lr_schedule: str = _choice("optimizer", "cosine", SCHEDULES,
        "The decay. wsd holds the rate, then falls linearly over the last fifth.")
    grad_accum: int = _flag("optimizer", 1, integer(), "Batches per process in one step.",
        per_launch=True)
    global_batch: int | None = _flag("optimizer", None, integer(),
        "Windows in a step over all processes. --grad_accum is chosen to give it.", per_launch=True)
    grad_clip: float = _flag("optimizer", 1.0, number(), "Largest gradient norm; 0 is off.",
        metavar="X")
    weight_decay: float = _flag("optimizer", 0.0, number(), "For the large matrices only.",
        metavar="X")
    beta1: float = _flag("optimizer", 0.9, number(below=1), "AdamW's beta 1.", metavar="X")
    beta2: float = _flag("optimizer", 0.99, number(below=1), "AdamW's beta 2.", metavar="X")
    adam_eps: float = _flag("optimizer", 1e-8, number(positive=True),
        "AdamW's epsilon. For SpikeGPT the default is 4e-09, and for RWKV-7 1e-18.", metavar="X")
    dropout: float = _flag("optimizer", 0.0, number(below=1),
        "After each block, or wherever a GPT-style model has dropout. "
        "For SpikeGPT the default is 0.03.", metavar="X")
    logit_penalty: float = _flag("optimizer", 5e-5, number(),
        "Weight of the mean squared largest logit. It is never part of a reported loss. "
        "For GPT-style models the default is 0.",
        metavar="X")

    grad_cp: bool = _switch("engine", "Recompute each block in backward: less memory, more time.",
        per_launch=True)
    segment_len: int | None = _flag("engine", None, integer(),
        "Take each window in segments of N tokens, with exact gradients, so that memory follows N.",
        per_launch=True)
    deepspeed: str | None = _name("engine", None, "NAME|FILE",
        "zero2, zero2-v100, zero2-bf16, zero2-offload, zero3, or your own JSON.", per_launch=True)
    timeout: float = _flag("launch", 1800.0, number(least=1, most=1e8),
        "How long a process waits for the others, in every process group.", metavar="SECONDS",
        per_launch=True)

    proj_dir: str = _name("run", "out", "DIR", "Where the run is written.", per_launch=True)
    resume: str | None = _name("run", None, "DIR",
        "Continue from DIR. Alone: from the newest whole checkpoint in --proj_dir, if any.",
        bare="true", per_launch=True)
    epoch_save_frequency: int = _flag("run", 1, integer(0),
        "Save every N mini-epochs; 0 is never. Not applied unasked when --save_every is set.")
    save_every: int = _flag("run", 0, integer(0), "Save every N steps; 0 is never.")
    save_interval: float = _flag("run", 900.0, values.seconds,
        "Save when this much time has passed since the last save; 0 is never.", metavar="TIME")
    time_limit: float = _flag("run", 0.0, values.seconds,
        "Save and stop after this long, such as 11.5h; 0 is never.", metavar="TIME",
        per_launch=True)
    keep_last: int = _flag("run", 3, integer(0),
        "Checkpoints to keep, besides the best by validation; 0 keeps all.")
    eval_every: int | None = _flag("run", None, integer(0),
        "Validate every N steps, and first and last. Default: after each mini-epoch.")
    eval_windows: int | None = _flag("run", None, integer(),
        "Validate on at most N evenly spaced windows. Default: all.")
    log_every: int | None = _flag("run", None, integer(),
        "Record and print every N steps. Default: record each step, print every 10 seconds.")
    wandb: str | None = _name("run", None, "PROJECT", "Also log to this Weights & Biases project.")

    seed: int = _flag("seed", 0, integer(0),
        "Fixes initialisation, data order and sampling. Default: 0, so change it for a new sample.")

    show: int = _flag("prepare", 0, integer(0, 10_000),
        "Print the first N examples as the model will see them, with the scored parts marked.")

    stride: int | None = _flag("scoring", None, integer(),
        "Tokens from one window's start to the next. Default: --ctx_len.")
    carry_state: bool = _switch("scoring", "Carry the recurrent state through the whole text.")

    gpus: str | None = _name("plan", None, "CARDS",
        "Estimate for other hardware, such as 4xV100-16GB, in place of timing this machine.")
    data_tokens: int | None = _flag("plan", None, integer(),
        "With --gpus: the size of the data, if it is not at hand.")

    output: str | None = _name("file", None, "PATH",
        "For export, a .pth file or a Hugging Face folder. For report, an .html or .png file "
        "(default report.html).", aliases=("out",))
    dtype: str = _choice("export", "fp32", ("fp32", "fp16", "bf16"), "The type to write.")
    adapter: str = _choice("export", "merged", ("merged", "apart"),
        "Write the model with its adapter folded in, or the adapter alone.")

    prompt: str = _flag("sampling", "\n", str, "The text to continue.", metavar="TEXT")
    chat: bool = _switch("sampling", "Put the prompt as a user's turn, and print the answer.")
    max_new_tokens: int = _flag("sampling", 200, integer(), "Tokens to generate at most.")
    temperature: float = _flag("sampling", 1.0, number(), "0 takes the likeliest token.",
        metavar="X")
    top_p: float = _flag("sampling", 0.9, number(positive=True, most=1),
        "Draw from the likeliest tokens that hold this much probability.", metavar="X")
    top_k: int = _flag("sampling", 0, integer(0), "Draw from the N likeliest tokens; 0 is all.")

    only: tuple[str, ...] = _flag("bench", (), one_of(*BENCH_PARTS), "Measure only these parts.",
        metavar="|".join(BENCH_PARTS), many=True)
    seconds: float = _flag("bench", 120.0, values.seconds,
        "Time to spend on repeats. More gives steadier figures.", metavar="TIME")

    json: bool = _switch("output", "Print one JSON object on stdout, and nothing else there.")

    names: tuple[str, ...] = ()  # the words that stand without a flag
    reading: int = READING
    # The settings that the user chose, as opposed to defaults.
    given: frozenset[str] = frozenset()
    inherited: frozenset[str] = frozenset()  # of those, the ones that a resumed run brought along
    # fmt: on

    def with_defaults(self, **defaults: Any) -> "Settings":
        """Take each value unless the user chose that setting."""
        return dataclasses.replace(
            self, **{name: value for name, value in defaults.items() if name not in self.given}
        )

    def with_choices(self, **choices: Any) -> "Settings":
        return dataclasses.replace(self, **choices, given=self.given | set(choices))

    def without(self, names: Set[str]) -> "Settings":
        """As if nobody had chosen these."""
        defaults = {name: getattr(Settings(), name) for name in names}
        return dataclasses.replace(
            self, **defaults, given=self.given - names, inherited=self.inherited - names
        )

    @property
    def cache(self) -> Path:
        return Path(self.cache_dir).expanduser() if self.cache_dir else files.cache_home()


FLAGS: dict[str, Flag] = {
    item.name: item.metadata["flag"] for item in dataclasses.fields(Settings) if item.metadata
}


@dataclass(frozen=True)
class Command:
    summary: str
    groups: tuple[str, ...]
    names: str = ""  # what the words without a flag are, if it takes any

    @property
    def flags(self) -> dict[str, Flag]:
        return {name: flag for name, flag in FLAGS.items() if flag.group in self.groups}


_TRAINING: tuple[str, ...] = (
    "data",
    "model",
    "adapter",
    "batch",
    "length",
    "optimizer",
    "device",
    "engine",
)
_TRAINING += ("launch", "run", "seed")
COMMANDS = {
    "finetune": Command("Train a model, from scratch or from --load_model.", _TRAINING),
    "plan": Command(
        "Say what finetune would cost with these flags.", ("plan", *_TRAINING, "output")
    ),
    "prepare": Command(
        "Tokenise data ahead of a run.", ("prepare", "data", "model", "seed", "output")
    ),
    "evaluate": Command(
        "Score a model on --test_file, else --valid_file, else --data_file.",
        ("data", "model", "batch", "scoring", "device", "launch", "seed", "output"),
    ),
    "generate": Command("Continue a prompt.", ("sampling", "seed", "model", "data", "device")),
    "export": Command("Write a model for other programs.", ("file", "export", "model", "data")),
    "report": Command("Chart one run, or compare several.", ("file",), names="RUN"),
    "recipes": Command("List the bundled recipes, or show some.", (), names="NAME"),
    "bench": Command("Measure kernels, training steps and memory.", ("bench", "device", "output")),
    "doctor": Command("Check hardware, versions and kernels.", ("device", "output")),
}
