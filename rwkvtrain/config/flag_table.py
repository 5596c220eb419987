"""Every flag of every command. A flag means the same wherever it is accepted."""

import dataclasses
from dataclasses import dataclass

from rwkvtrain.config import values
from rwkvtrain.config.flag import Flag, OnResume, choice, flag, name, sources, switch
from rwkvtrain.config.objectives import NEXT_TOKEN, OBJECTIVES
from rwkvtrain.config.sections import (
    DENSE,
    NF4,
)
from rwkvtrain.config.values import integer, number, one_of

FIXED, REPORTED = OnResume.FIXED, OnResume.REPORTED

# The names of models/families.py and their variants, repeated so that --help needs no torch.
MODEL_TYPES: tuple[str, ...] = ("RWKV", "RWKV-4", "RWKV-ffnPre", "SpikeGPT", "SpikeGPT-ffnPre")
MODEL_TYPES += ("RWKV-5", "RWKV-6", "RWKV-7", "GPT")
SCHEDULES = ("cosine", "linear", "exponential", "constant", "wsd")
BENCH_PARTS = ("kernels", "steps", "engines", "contexts", "memory")
LATEST = "latest"
AUTO_BATCH = 0


@dataclass(frozen=True)
class FlagValues:
    # fmt: off
    data_file: tuple[str, ...] = sources("data",
        "Files, folders, globs, a .bin/.idx prefix, a named set such as wikitext-2:train, or "
        "hf:OWNER/NAME[@REVISION][:CONFIG[:SPLIT]].",
        per_node=True)
    valid_file: tuple[str, ...] = sources("data", "Held-out data, scored during training.",
        per_node=True)
    test_file: tuple[str, ...] = sources("data", "Held-out data, scored once at the end.",
        per_node=True)
    valid_fraction: float | None = flag("data", None, number(positive=True, below=1),
        "Hold out this fraction of --data_file, in place of --valid_file.",
        metavar="X", per_node=True)
    hold_out: str = choice("data", "random", ("random", "last"),
        "Which records --valid_fraction takes: by a hash of their content, or the last, for data "
        "in order of time. One long text always gives its end.", per_node=True)
    overlap: str = choice("data", "drop", ("drop", "keep"),
        "What becomes of training examples that are also held out. With keep, no figure is "
        "called held-out.", per_node=True)
    tokenizer: str | None = name("data", None, "NAME|FILE",
        "bytes, char, neox, world, bpe (learned from the data), a tokenizer.json or vocab.json, "
        "a folder or a Hub id. Default: the model's or the data's own, else bytes.", per_node=True)
    vocab_size: int | None = flag("data", None, integer(2, 2**24),
        "Size of a new bpe tokenizer (default 16384), or a new model's padded vocabulary.",
        per_node=True)
    encoding: str | None = flag("data", None, values.encoding,
        "Default: UTF-8, or what a BOM says; every line end becomes LF. raw keeps every byte.",
        metavar="NAME", per_node=True)
    doc_separator: str | None = flag("data", None, str,
        "A line that ends a document in a text file; '' means a blank line.", metavar="LINE",
        per_node=True)
    text_key: str | None = name("data", None, "FIELD",
        "The field or column of the records to read. Default: text, or a chat form.",
        per_node=True)
    cache_dir: str | None = name("data", None, "DIR",
        "Where token caches and named sets live. Default: ~/.cache/rwkvtrain.", per_launch=True,
        per_node=True)

    data_weights: tuple[float, ...] = flag("mixture", (), number(most=1e12),
        "One for each entry of --data_file, in its order: that source's fraction of the examples.",
        metavar="W", many=True, on_resume=FIXED)
    add_tokens: str | None = name("corpus", None, "FILE",
        "New tokens for a loaded model's Hugging Face tokenizer, one on each line.", per_node=True)

    load_model: str | None = name("model", None, "MODEL",
        "A .pth or .safetensors file, a run, a checkpoint, a Hugging Face or peft folder, or a "
        "Hub id, as OWNER/NAME[@REVISION][/FILE].",
        per_node=True)
    base_model: str | None = name("model", None, "MODEL",
        "The model under an adapter or a tuned state. Default: the one that it names.",
        per_launch=True, per_node=True)
    model_type: str | None = choice("model", None, MODEL_TYPES,
        "Default, and plain RWKV: RWKV-4 from scratch; with --load_model, the file decides.")
    spike_embedding: str | None = choice("model", None, ("binary", "real"),
        "SpikeGPT's embedding. Default: binary from scratch, else whichever scores best.")
    n_layer: int = flag("model", 6, integer(1, 1024), "Blocks in a new model.", on_resume=FIXED)
    n_embd: int = flag("model", 512, integer(2, 65536), "Width of a new model.", on_resume=FIXED)
    head_size: int | None = flag("model", None, integer(8, 128),
        "Channels per head in a new RWKV-5, 6 or 7 or GPT. Default: 64.", on_resume=FIXED)
    ctx_len: int = flag("model", 1024, integer(1, 2**24),
        "Tokens in a window of text; a model trained here brings its own. Chats are cut at this "
        "only if you set it.",
        on_resume=FIXED)

    lora_rank: int = flag("adapter", 0, integer(0, 4096), "Train LoRA weights of this rank only.",
        on_resume=FIXED)
    lora_alpha: float | None = flag("adapter", None, number(positive=True),
        "LoRA's changes are scaled by this over the rank. Default: twice the rank.", metavar="X",
        on_resume=FIXED)
    lora_targets: tuple[str, ...] = flag("adapter", (), values.name,
        "Layers to adapt, such as att.key. Default: all linear ones but the head.",
        metavar="NAME", many=True, on_resume=FIXED)
    lora_dropout: float = flag("adapter", 0.0, number(below=1),
        "Dropout on the input of each LoRA pair.", metavar="X", on_resume=REPORTED)
    tune_state: bool = switch("adapter", "Train only the initial state of RWKV-5, 6 or 7.",
        on_resume=FIXED)

    quant: str | None = choice("quant", None, (NF4, DENSE),
        "Hold the frozen linear layers in 4 bits, a teacher's too. Default: none, but an adapter "
        "is scored and sampled as it was trained.", on_resume=FIXED)

    objective: str = choice("objective", NEXT_TOKEN, tuple(OBJECTIVES),
        "What is minimised. dpo, orpo and simpo take pairs of a chosen and a rejected answer, "
        "grpo takes prompts and a reward, and distill a teacher.",
        on_resume=FIXED)
    preference_beta: float | None = flag("objective", None, number(positive=True),
        "The objective's β. Default: 0.1, and 2 for simpo.", metavar="X", on_resume=FIXED)
    simpo_margin: float | None = flag("objective", None, number(),
        "The margin of reward that simpo asks for. Default: 0.5.", metavar="X", on_resume=FIXED)
    nll_weight: float | None = flag("objective", None, number(),
        "Weight of the cross-entropy per token, of the chosen answers or beside a teacher. "
        "Default: 1 for orpo, else 0.", metavar="X", on_resume=FIXED)
    kl_weight: float | None = flag("objective", None, number(),
        "For grpo: the weight of the KL divergence from the first weights. Default: 0.",
        metavar="X", on_resume=FIXED)
    teacher_model: str | None = name("objective", None, "MODEL",
        "For distill: anything that --load_model takes, with the student's tokens.", per_node=True)
    distill_beta: float | None = flag("objective", None, number(most=1),
        "0, the default, is KL(teacher ‖ student), and 1 the reverse. Between them lies the "
        "generalised Jensen-Shannon divergence.", metavar="X", on_resume=FIXED)
    distill_temperature: float | None = flag("objective", None, number(least=0.01, most=100),
        "Divides the logits of both teacher and student. Default: 1.", metavar="X",
        on_resume=FIXED)
    on_policy: float | None = flag("objective", None, number(most=1),
        "For distill: the fraction of steps that are taken on the student's own answers. "
        "Default: 0.", metavar="X", on_resume=FIXED)

    reward: tuple[str, ...] = flag("reward", (), values.name,
        "Score the model's answers: exact_match, last_number, json_match, or a function of your "
        "own. none drops it from a resumed run.", metavar="NAME|FILE.py:FUNCTION", many=True,
        on_resume=REPORTED, per_node=True)
    reward_weights: tuple[float, ...] = flag("reward", (), number(least=-1e9),
        "One for each --reward. Default: 1.", metavar="X", many=True, on_resume=REPORTED)
    environment: str | None = flag("reward", None, values.name_or_none,
        "Play each record as an episode of several turns, against this class.",
        metavar="FILE.py:CLASS", on_resume=REPORTED, per_node=True)
    max_turns: int | None = flag("reward", None, integer(),
        "The model's turns in an episode, at most. Default: as many as fit in --ctx_len.",
        on_resume=REPORTED)

    batch_size: int = flag("batch", 4, values.batch_size,
        "Examples per process at a time, or if packed, room for that many; auto is the most that "
        "fit. Answers are generated 64 at a time unless this is set.", metavar="N|auto",
        aliases=("micro_bsz",), per_launch=True)

    packing: str = choice("packing", "auto", ("auto", "on", "off"),
        "Lay examples of different lengths end to end, each from a fresh state, in place of "
        "padding them. on fails rather than pads.", per_launch=True)
    isolate_documents: bool = switch("packing",
        "Each document of a text is an example of its own, cut into windows if it is longer than "
        "--ctx_len. Otherwise documents are joined, and each sees those before it.",
        on_resume=FIXED)

    device: str = choice("device", "auto", ("auto", "cuda", "cpu"), "Where the model runs.",
        per_launch=True)
    precision: str = choice("device", "auto", ("auto", "fp32", "fp16", "bf16"),
        "auto trains in bf16 from sm_80, or fp16 if the model needs its digits; in fp16 on sm_70 "
        "and sm_75; and in bf16 on a CPU that has it where that is faster and as good; else in "
        "fp32. It evaluates and generates in fp32.",
        per_launch=True, on_resume=REPORTED)
    kernel: str = choice("device", "auto", ("auto", "cuda", "cpu", "reference"),
        "auto takes the best that works; a named backend fails rather than falls back.",
        per_launch=True, per_node=True)
    t_max: int = flag("device", 1024, integer(1, 2**24),
        "Most time steps in one CUDA launch of WKV-4 or LIF. Longer sequences run as several.",
        aliases=("T_MAX",), per_launch=True, per_node=True)

    n_epoch: int | None = flag("length", None, integer(), "Mini-epochs to train.",
        on_resume=REPORTED)
    epoch_length_fixed: int | None = flag("length", None, integer(),
        "Examples in a mini-epoch over all processes, rounded up to whole steps. Default: a pass.",
        on_resume=REPORTED)
    passes: float | None = flag("length", None, number(positive=True),
        "Passes over the data. With no length given, a run is one pass, or one mini-epoch if "
        "--epoch_length_fixed is set.", metavar="X", on_resume=REPORTED)
    max_tokens: int | None = flag("length", None, integer(), "Tokens to train on, in all.",
        on_resume=REPORTED)
    max_steps: int | None = flag("length", None, integer(), "Optimizer steps to take, in all.",
        on_resume=REPORTED)

    optimizer: str = choice("optimizer", "adamw", ("adamw", "muon"),
        "muon steps the blocks' matrices, at AdamW's rates, and leaves the rest to AdamW.",
        on_resume=FIXED)
    lr_init: float = flag("optimizer", 6e-4, number(),
        "Peak learning rate. With --load_model the default is 3e-05; "
        "for LoRA 2e-04; for a state 0.01. A preference --objective has lower ones.",
        metavar="X", on_resume=REPORTED)
    lr_final: float | None = flag("optimizer", None, number(),
        "Rate on the last step. Default: a tenth of --lr_init.", metavar="X", on_resume=REPORTED)
    warmup_tokens: int | None = flag("optimizer", None, integer(0),
        "Length of the linear warm-up, over all processes. Default: none.", on_resume=REPORTED)
    warmup_steps: int | None = flag("optimizer", None, integer(0), "The same, in steps.",
        on_resume=REPORTED)
    lr_schedule: str = choice("optimizer", "cosine", SCHEDULES,
        "The decay. wsd holds the rate, then falls linearly over the last fifth.",
        on_resume=REPORTED)
    grad_accum: int = flag("optimizer", 1, integer(),
        "Batches per process in one step. Packed examples may take more or fewer.", per_launch=True)
    global_batch: int | None = flag("optimizer", None, integer(),
        "Examples in a step over all processes. --grad_accum is chosen to give it.",
        per_launch=True)
    group_by_length: bool = switch("optimizer",
        "Chats of like length share a step. It saves padding where they cannot be packed.",
        on_resume=FIXED)
    grad_clip: float = flag("optimizer", 1.0, number(), "Largest gradient norm; 0 is off.",
        metavar="X", on_resume=REPORTED)
    weight_decay: float = flag("optimizer", 0.0, number(), "For the weight matrices only.",
        metavar="X", on_resume=REPORTED)
    beta1: float = flag("optimizer", 0.9, number(below=1), "AdamW's beta 1.", metavar="X",
        on_resume=REPORTED)
    beta2: float = flag("optimizer", 0.99, number(below=1), "AdamW's beta 2.", metavar="X",
        on_resume=REPORTED)
    adam_eps: float = flag("optimizer", 1e-8, number(positive=True),
        "AdamW's epsilon. For SpikeGPT the default is 4e-09, and for RWKV-7 1e-18.", metavar="X",
        on_resume=REPORTED)
    dropout: float = flag("optimizer", 0.0, number(below=1),
        "After each block, or wherever a GPT-style model has dropout. "
        "For SpikeGPT the default is 0.03.", metavar="X", on_resume=REPORTED)
    logit_penalty: float = flag("optimizer", 5e-5, number(),
        "Weight of the mean squared largest logit. It is never part of a reported loss. "
        "For GPT-style models the default is 0.",
        metavar="X", on_resume=REPORTED)

    grad_cp: bool = switch("engine", "Recompute each block in backward: less memory, more time.",
        per_launch=True)
    segment_len: int | None = flag("engine", None, integer(),
        "Take each sequence in segments of N tokens, with exact gradients, so memory follows N.",
        per_launch=True)
    cuda_graphs: str = choice("engine", "auto", ("auto", "on", "off"),
        "Replay each batch's launches without Python. auto does so where a trial shows that it "
        "works; on fails rather than goes without, and pads unpacked examples to one length.",
        per_launch=True)
    deterministic: str = choice("engine", "on", ("on", "off"),
        "On a GPU, torch adds in a fixed order, so that a resumed run keeps its bits. "
        "off lets attention's backward use more of the card.", on_resume=REPORTED)
    compile: bool = switch("engine",
        "torch.compile each block of a GPT-style model. It needs an Ampere card or newer.",
        per_launch=True)
    deepspeed: str | None = name("engine", None, "NAME|FILE",
        "zero2, zero2-v100, zero2-bf16, zero2-offload, zero3, or your own JSON.", per_launch=True,
        per_node=True)
    timeout: float = flag("launch", 1800.0, number(least=1, most=1e8),
        "How long a process waits for the others, in every process group.", metavar="SECONDS",
        per_launch=True)

    proj_dir: str = name("run", "out", "DIR", "Where the run is written.", per_launch=True,
        per_node=True)
    resume: str | None = name("run", None, "DIR",
        "Continue from DIR. Alone: from the newest whole checkpoint in --proj_dir, if any.",
        bare="true", per_launch=True, per_node=True)
    epoch_save_frequency: int | None = flag("run", None, integer(0),
        "Save every N mini-epochs; 0 is never. Default: after each, unless --save_every is set.")
    save_every: int = flag("run", 0, integer(0), "Save every N steps; 0 is never.")
    save_interval: float = flag("run", 900.0, values.seconds,
        "Save when this much time has passed since the last save; 0 is never.", metavar="TIME")
    time_limit: float = flag("run", 0.0, values.seconds,
        "Save and stop after this long, such as 11.5h; 0 is never.", metavar="TIME",
        per_launch=True)
    keep_last: int | None = flag("run", None, integer(0),
        "Checkpoints to keep, besides the best by validation; 0 keeps all. Default: the last 3, "
        "and all that --save_every or --epoch_save_frequency asks for.", on_resume=REPORTED)
    eval_every: int | None = flag("run", None, integer(0),
        "Validate every N steps, and first and last. Default: after each mini-epoch.")
    eval_windows: int | None = flag("run", None, integer(),
        "Validate on at most N evenly spaced examples. Default: all.")
    patience: int | None = flag("run", None, integer(0),
        "Finish after N validations in a row without a new best; 0 is never.", on_resume=REPORTED)
    final: str | None = choice("run", None, ("best", "last"),
        "Which model becomes final. Default: the best by reward or else by loss, if there is a "
        "validation.")
    sample_file: str | None = flag("run", None, values.name_or_none,
        "Prompts that are answered at each validation, into samples.jsonl. none drops it from a "
        "resumed run.", metavar="FILE", per_node=True)
    log_every: int | None = flag("run", None, integer(),
        "Record and print every N steps. Default: record each step, print every 10 seconds.")
    wandb: str | None = name("run", None, "PROJECT",
        "Also log to this Weights & Biases project. Alone: to rwkvtrain.", bare="rwkvtrain",
        per_node=True)
    tensorboard: bool = switch("run", "Also log for TensorBoard, to tensorboard/ in --proj_dir.",
        per_node=True)

    seed: int = flag("seed", 0, integer(0),
        "Fixes initialisation, data order and sampling. Default: 0 in training; for sampled text "
        "a fresh one, which the command prints.",
        on_resume=FIXED)

    show: int = flag("prepare", 0, integer(0, 10_000),
        "Print the first N examples as the model will see them, with the scored parts marked.")

    stride: int | None = flag("scoring", None, integer(),
        "Tokens from one window's start to the next. Default: --ctx_len.")
    carry_state: bool = switch("scoring", "Carry the recurrent state through the whole text.")
    reference_model: str | None = name("scoring", None, "MODEL",
        "For --objective dpo. Default: the model that --load_model was tuned from.")
    tasks: tuple[str, ...] = flag("scoring", (), values.name,
        "Also run these tasks of lm-eval, such as lambada_openai.", metavar="NAME", many=True)
    task_dir: str | None = name("scoring", None, "DIR", "A folder with tasks of your own.")
    num_fewshot: int | None = flag("scoring", None, integer(0),
        "Solved examples before each question of a task. Default: as the task has it.")
    apply_chat_template: bool = switch("scoring",
        "Put the tasks' questions as a user's turns, and the solved examples as earlier turns.")
    answers: bool = switch("scoring",
        "Also answer each chat greedily, and count the answers that equal its last turn.")
    limit: int | None = flag("scoring", None, integer(),
        "Take only the first N examples of each task, and for --answers or a reward.")

    gpus: str | None = name("plan", None, "CARDS",
        "Estimate for other hardware, such as 4xV100-16GB, in place of timing this machine.")
    driver: int | None = flag("plan", None, integer(100),
        "With --gpus: the NVIDIA driver there, such as 535. Default: this machine's, or a new one.")
    data_tokens: int | None = flag("plan", None, integer(),
        "With --gpus: the size of the data, if it is not at hand.")

    output: str | None = name("file", None, "PATH",
        "For export, a .pth, .safetensors or .gguf file, or a Hugging Face folder. For report, an "
        ".html, .md, .tex, .png, .svg, .pdf or .csv file (default report.html). For "
        "the answers of generate and evaluate, a .jsonl file.", aliases=("out",))
    dtype: str = choice("export", "fp32", ("fp32", "fp16", "bf16", "q8_0"),
        "The type to write. q8_0 is for GGUF.")
    adapter: str = choice("export", "merged", ("merged", "apart"),
        "Write the model with its adapter folded in, or the adapter alone.")

    prompt: str = flag("prompt", "\n", str, "The text to continue. Default: what is piped in.",
        metavar="TEXT")
    prompts_file: str | None = name("prompt", None, "FILE",
        "Answer each prompt of this file, in batches, as JSON lines to --output or stdout.")
    chat: bool = switch("prompt", "Put the prompt as a user's turn, and print the answer.")
    system: str | None = flag("conversation", None, str,
        "The system prompt. For generate, it implies --chat.", metavar="TEXT")

    think: str | None = choice("conversation", None, ("on", "off"),
        "Have a reasoning model think before it answers, or not. For generate, it implies --chat. "
        "Default: as its template has it.")
    max_new_tokens: int = flag("answer", 200, integer(), "Tokens to generate at most.",
        on_resume=REPORTED)
    samples: int = flag("samples", 1, integer(1, 1 << 20),
        "Independent answers to each prompt. For grpo the default is 8.", on_resume=REPORTED)
    temperature: float = flag("temperature", 1.0, number(),
        "Of sampling; 0 takes the likeliest token.", metavar="X", on_resume=REPORTED)
    top_p: float = flag("sampling", 0.9, number(positive=True, most=1),
        "Draw from the likeliest tokens that hold this much probability.", metavar="X")
    top_k: int = flag("sampling", 0, integer(0), "Draw from the N likeliest tokens; 0 is all.")
    repetition_penalty: float = flag("sampling", 1.0, number(positive=True),
        "Above 1, tokens that are in the text already become less likely.", metavar="X")
    presence_penalty: float = flag("sampling", 0.0, number(least=-100, most=100),
        "Taken off the logit of each token that has been generated already.", metavar="X")
    frequency_penalty: float = flag("sampling", 0.0, number(least=-100, most=100),
        "The same, once for each time that it has been.", metavar="X")
    stop: tuple[str, ...] = flag("sampling", (), values.text,
        "End the text before any of these. In bash, a line break is $'\\n'.",
        metavar="TEXT", many=True)

    only: tuple[str, ...] = flag("bench", (), one_of(*BENCH_PARTS), "Measure only these parts.",
        metavar="|".join(BENCH_PARTS), many=True)
    seconds: float = flag("bench", 120.0, values.seconds,
        "Time to spend on repeats. More gives steadier figures.", metavar="TIME")

    json: bool = switch("output", "Print one JSON object on stdout, and nothing else there.")
    # fmt: on


FLAGS: dict[str, Flag] = {
    item.name: item.metadata["flag"] for item in dataclasses.fields(FlagValues) if item.metadata
}
