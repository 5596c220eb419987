"""Decide a run's settings. `resolve` is the whole of it, from the top, with every check.

It writes nothing but a download of --sample_file. What it cannot know by itself, it asks of a
`Machine`. For `finetune` and `plan` that is this one, which loads data and weights for its answers
and fills the caches. For `plan --gpus` it is other hardware, known from its data sheet.
"""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rwkvtrain.base import console, hardware
from rwkvtrain.base.errors import UserError
from rwkvtrain.config import user_code
from rwkvtrain.config.flag_table import AUTO_BATCH
from rwkvtrain.config.flags import Arguments
from rwkvtrain.config.learning_rates import default_lr_final, finetuning_lr
from rwkvtrain.config.schedule import NEW_RUN
from rwkvtrain.config.settings import Settings
from rwkvtrain.data import loading
from rwkvtrain.data.readers import hub_sets, named
from rwkvtrain.data.readers.prompts import Prompt
from rwkvtrain.data.tokenization import vocabulary
from rwkvtrain.engine.zero_config import DeepSpeedConfig
from rwkvtrain.evaluation import teachers
from rwkvtrain.generation import model_loading
from rwkvtrain.models.adapters import attaching
from rwkvtrain.models.families import family_of, new_spec
from rwkvtrain.models.io import opening
from rwkvtrain.models.io.stored import address
from rwkvtrain.models.spec import AdapterSpec, ModelSpec
from rwkvtrain.planning import batching, long_chats, precision
from rwkvtrain.planning.cards import Card
from rwkvtrain.planning.cluster import Cluster
from rwkvtrain.planning.costs import Costs
from rwkvtrain.planning.forecast import DataSize, Forecast
from rwkvtrain.planning.model_stats import ModelStats
from rwkvtrain.training import changes, limits, resume, samples
from rwkvtrain.training.checkpoint import Checkpoint
from rwkvtrain.training.run_folder import RunFolder


@dataclass(frozen=True)
class ModelMetadata:
    """What is known of a stored model before it is built."""

    spec: ModelSpec
    ctx_len: int | None = None
    standalone_adapter: AdapterSpec | None = None  # one that came without its run


@dataclass(frozen=True)
class SizesAndDevice:
    data: DataSize
    model_stats: ModelStats
    card: Card


class Machine(Protocol):
    """Where a run would take place. `resolve` asks each question once, in this order."""

    processes: int

    def choose_device(self, settings: Settings) -> hardware.Capability | None:
        """Returns the GPU's compute capability, or None for a CPU."""

    def model_metadata(
        self, settings: Settings, resume_from: Checkpoint | None
    ) -> ModelMetadata | None:
        """Of the checkpoint, or else of --load_model; None for a new model."""

    def load_data_and_model(
        self, settings: Settings, spec: ModelSpec, resume_from: Checkpoint | None
    ) -> SizesAndDevice:
        """The slow part, with the kernels' build. A new model's `spec` lacks its vocabulary."""

    def largest_batch(self, settings: Settings, costs: Costs, limit: int) -> int:
        """Only for --batch_size auto."""

    def holds_one(self, settings: Settings, costs: Costs) -> bool:
        """Whether a batch of one example fits. Only for long chats."""


@dataclass(frozen=True)
class Resolved:
    settings: Settings  # final. Each package takes its section of them.
    forecast: Forecast  # with the schedule and the layout that follow from them
    ds_config: DeepSpeedConfig
    # Before `auto` or a resume changed --batch_size and --grad_accum. A resume compares these.
    asked: Settings
    sample_prompts: list[Prompt]


def resolve(arguments: Arguments, resume_from: Checkpoint | None, machine: Machine) -> Resolved:
    """`resume_from` is the checkpoint to resume.

    --device, --kernel, --packing and --cuda_graphs may still be `auto`.
    """
    # The flags, laid over the saved run's settings.
    settings = resume.over_saved(arguments, resume_from) if resume_from else arguments.settings
    settings = settings.with_overrides(proj_dir=str(RunFolder.named_by(arguments.settings).path))
    resume.refuse_unnamed_code(settings, resume_from)
    limits.check_data_flags(settings)
    with resume.inheritance_explained(settings):
        sample_prompts = samples.read(settings.sample_file, settings.data)

    # The hardware, the DeepSpeed JSON and the launcher.
    processes, capability = machine.processes, machine.choose_device(settings)
    ds_config = DeepSpeedConfig.read(settings, on_cpu=capability is None)
    limits.check_examples_per_step(settings, processes)
    settings = asked = ds_config.apply(settings, processes)
    limits.check_examples_per_step(settings, processes)  # the JSON may have set the batch
    limits.check_lr(settings)
    precision_is_open = settings.precision == "auto"
    settings = _with_precision(settings, ds_config, capability)

    # The model's metadata.
    metadata = machine.model_metadata(settings, resume_from)
    if resume_from and metadata:
        settings = resume.inherit(settings, resume_from, metadata.spec)
        settings = settings.with_defaults(ctx_len=metadata.ctx_len or settings.ctx_len)
        settings = resume.keep_global_batch(settings, resume_from, processes)
        # Only a check: the JSON's accumulation may conflict with the one that was just chosen.
        ds_config.apply(settings.with_overrides(grad_accum=settings.grad_accum), processes)
    elif metadata:
        settings = _with_stored_model(settings, metadata)
    spec = metadata.spec if metadata else new_spec(settings.model, tokenizer_size=1)
    settings.check_objective()
    limits.check_auto_batch(settings, processes)
    limits.check_combinations(settings, ds_config.zero_stage)
    limits.check_rewards(settings, ds_config.zero_stage)
    if settings.tune_state:
        attaching.check_state_is_tunable(spec)
    limits.check_speed_flags(settings, spec, capability, ds_config.zero_stage)
    model_loading.check_ctx_len(spec, settings)

    # The sizes of the data and the model. All that needs neither has been checked by now.
    sizes = machine.load_data_and_model(settings, spec, resume_from)
    if precision_is_open:
        preferred = _preferred_precision(settings, capability, sizes.model_stats, resume_from)
        if ds_config.allowed_precision(preferred) == preferred:
            settings = settings.with_overrides(precision=preferred)
    settings = _with_model_defaults(settings, sizes.model_stats.spec, ds_config)
    settings = _with_absolute_paths(settings, ds_config)
    if not sizes.data.cuts:  # with no chat to cut, config.yaml can record the window
        settings = settings.with_overrides(ctx_len=settings.ctx_len)
    if settings.declaration.learns_from_rewards:
        with_answers = sizes.data.with_answers(settings.plan, sizes.model_stats.spec.positions)
        sizes = dataclasses.replace(sizes, data=with_answers)
    if teacher := sizes.model_stats.teacher:
        longest = sizes.data.longest_chat, sizes.data.longest_held_out_chat
        teachers.check_positions(
            teacher.spec, max(*longest, settings.ctx_len * sizes.data.has_text)
        )
    cluster = Cluster.of(sizes.card, processes, ds_config)
    costs = Costs(settings.plan, sizes.model_stats, cluster, sizes.data.length_stats)
    limits.check_packing_flags(costs)
    holds_one = functools.partial(machine.holds_one, settings)
    long_chats.check_run(costs, sizes.data, holds_one, is_resumed=bool(resume_from))

    # The split of the batch.
    if settings.batch_size == AUTO_BATCH:
        limit = batching.max_useful_batch(settings.plan, processes, sizes.data.num_examples)
        if resume_from and resume_from.identity.processes == processes:
            # With the saved micro-batch size, the resume is bitwise identical.
            limit = min(limit, resume_from.settings.batch_size)
        largest = machine.largest_batch(settings, costs, limit)
        size, grad_accum = batching.split_of_batch(settings.plan, largest, processes)
        settings = settings.with_overrides(batch_size=size, grad_accum=grad_accum)
    # --batch_size and --grad_accum now give the global batch. If it were recorded as well, a resume
    # on another number of processes would find the three in conflict.
    settings = dataclasses.replace(settings, global_batch=None)

    # The schedule.
    resumed_at = NEW_RUN
    if resume_from:
        resumed_at = resume.resume_point(settings, resume_from, processes, sizes.data)
    forecast = Forecast(dataclasses.replace(costs, settings=settings.plan), sizes.data, resumed_at)
    if resume_from:
        resume.check_best_is_kept(settings, forecast.schedule, resume_from, sizes.data)
        changes.review_changes(settings, forecast.schedule, resume_from, processes)
        if arguments.command == "finetune" and not arguments.is_repeated:
            changes.review_omissions(settings, forecast.schedule, resume_from)
    if not resume_from:
        limits.check_patience(settings.patience, forecast.validations)
    limits.check_activation_memory(forecast)
    return Resolved(settings, forecast, ds_config, asked, sample_prompts)


def continued_adapter(settings: Settings, standalone: AdapterSpec | None) -> AdapterSpec | None:
    """The standalone adapter that this run goes on training: a LoRA, or a state if so asked."""
    tunes_only_a_state = settings.tune_state and not settings.lora_rank
    return standalone if standalone and (standalone.rank or tunes_only_a_state) else None


def _with_precision(
    settings: Settings, ds_config: DeepSpeedConfig, capability: hardware.Capability | None
) -> Settings:
    chosen = ds_config.choose_precision(settings.precision, capability)
    if ds_config.json and not ds_config.zero_stage:
        console.say(f"{ds_config.label} has no ZeRO stage, so its settings run without DeepSpeed")
    return settings.with_overrides(precision=chosen)


def _preferred_precision(
    settings: Settings,
    capability: hardware.Capability | None,
    model: ModelStats,
    resume_from: Checkpoint | None,
) -> str:
    """For `auto`, once the model is known. So far `settings` has what suits the hardware."""
    saved = resume_from.settings.precision if resume_from else None
    if capability is None and settings.precision == "fp32":
        return precision.on_a_cpu(settings.plan, model, saved)
    if settings.precision == "bf16":
        return precision.on_a_card_with_bf16(model, saved)
    return settings.precision


def _with_stored_model(settings: Settings, metadata: ModelMetadata) -> Settings:
    """With its --ctx_len, and with the shape of an adapter that the run goes on training."""
    opening.check_flags(settings.model, metadata.spec)
    settings = settings.with_defaults(ctx_len=metadata.ctx_len or settings.ctx_len)
    if not (adapter := continued_adapter(settings, metadata.standalone_adapter)):
        return settings
    console.say(f"Training goes on with the adapter {settings.load_model}, over {adapter.base}")
    own: dict[str, Any] = {"lora_rank": adapter.rank, "tune_state": adapter.tunes_state}
    own |= {"lora_alpha": adapter.alpha or None, "lora_targets": tuple(adapter.targets)}
    for name, value in (own | {"add_tokens": None}).items():
        if getattr(settings, name) and getattr(settings, name) != value:
            raise UserError(
                f"{settings.load_model} is an adapter, which is trained on as it is, and --{name} "
                "asks for another. Leave the flag out; or `rwkvtrain export` it merged, and start "
                "from that."
            )
    return settings.with_overrides(**own)


def _with_model_defaults(
    settings: Settings, spec: ModelSpec, ds_config: DeepSpeedConfig
) -> Settings:
    defaults: dict[str, float] = dict(family_of(spec).defaults)
    if settings.load_model:
        defaults["lr_init"] = finetuning_lr(settings.plan).default
    settings = settings.with_defaults(**defaults).with_objective_defaults()
    settings = ds_config.with_lr_final(settings)
    return dataclasses.replace(
        settings.with_defaults(lr_final=default_lr_final(settings.lr_init)),
        model_type=spec.model_type,
        spike_embedding=spec.spike_embedding,
        n_layer=spec.n_layer,
        n_embd=spec.n_embd,
    )


def _with_absolute_paths(settings: Settings, ds_config: DeepSpeedConfig) -> Settings:
    """So that config.yaml works from any folder."""
    names = ["load_model", "base_model", "teacher_model", "cache_dir", "add_tokens", "sample_file"]
    if (settings.tokenizer or "").lower() not in vocabulary.NAMES:
        names.append("tokenizer")
    paths: dict[str, Any] = {"deepspeed": address(ds_config.name) if ds_config.name else None}
    paths |= {name: address(value) for name in names if (value := getattr(settings, name))}
    paths["reward"] = tuple(map(user_code.absolute, settings.reward_words))
    paths["environment"] = settings.environment and user_code.absolute(settings.environment)
    for flag, split in loading.SPLITS.items():
        paths[flag] = tuple(_absolute_source(x, split, settings) for x in getattr(settings, flag))
    return dataclasses.replace(settings, **paths)


def _absolute_source(entry: str, split: str, settings: Settings) -> str:
    path = Path(entry).expanduser()
    is_named = not path.is_file() and named.parse(entry, "train")
    if not path.exists() and entry.startswith(hub_sets.PREFIX):
        return hub_sets.pinned_to_commit(entry, split, settings.cache)
    return entry if is_named else str(path.absolute())
