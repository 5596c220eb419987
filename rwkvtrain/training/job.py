"""From flags to all that a run needs. What is slow or fallible comes before the process group."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from rwkvtrain.base import console, hardware
from rwkvtrain.base.errors import UserError
from rwkvtrain.config.recipe_file import Typed
from rwkvtrain.config.settings import AUTO_BATCH, COMMANDS, LATEST, Settings, default_lr_final
from rwkvtrain.data import loading
from rwkvtrain.data.loading import TrainingData
from rwkvtrain.data.readers import named
from rwkvtrain.data.sampler import Sampler
from rwkvtrain.data.tokenization import vocabulary
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.engine.rendezvous import Meeting, World
from rwkvtrain.engine.zero_config import EngineConfig
from rwkvtrain.models import adapters
from rwkvtrain.models.interface import Model
from rwkvtrain.models.io import opening, weights
from rwkvtrain.models.io.weights import StoredModel
from rwkvtrain.models.spec import GPT, RWKV7, ModelSpec, new_spec
from rwkvtrain.ops.backend import Backend
from rwkvtrain.planning import advice, batching, cards
from rwkvtrain.planning.costs import Costs, Setup
from rwkvtrain.planning.forecast import DataSize, Forecast
from rwkvtrain.planning.workload import Workload
from rwkvtrain.training import limits, resume, signals
from rwkvtrain.training.checkpoint import Checkpoint, Identity
from rwkvtrain.training.run_folder import RunFolder, run_of

# These may differ between nodes; what they point to is compared by content instead.
_LOCAL_SETTINGS = "load_model base_model deepspeed proj_dir resume wandb kernel t_max"

# Gives the settings, laid over those of an earlier run if it is handed them.
Parse = Callable[[Typed | None], Settings]


@dataclass(frozen=True)
class Job:
    forecast: Forecast
    config: EngineConfig
    device: torch.device
    backend: Backend
    model: Model
    tokenizer: Tokenizer
    data: TrainingData
    sampler: Sampler
    identity: Identity

    @property
    def settings(self) -> Settings:
        return self.forecast.settings


def folder_of(settings: Settings) -> RunFolder:
    if settings.resume and settings.resume != LATEST and "proj_dir" not in settings.given:
        folder = RunFolder(run_of(Path(settings.resume).expanduser()))
        if folder.steps():
            return folder
    return RunFolder(Path(settings.proj_dir).expanduser().absolute())


def prepare(parse: Parse, start: Checkpoint | None, meeting: Meeting) -> Job:
    """Every process calls this, and all end up with the same job."""
    settings, world = _asked(parse, start), meeting.world
    device = hardware.choose_device(settings.device)
    config = EngineConfig.read(settings, on_cpu=device.type == "cpu")
    limits.check_step(settings, world.size)
    settings = config.apply(settings, world.size)
    limits.check_step(settings, world.size)  # the JSON may have set the batch
    limits.check_rates(settings)
    settings = with_precision(settings, config, hardware.capability(device))
    asked = settings.batch_size, settings.grad_accum
    settings, stored = _with_stored(settings, start, config, world)
    first_weights = start.identity.first_weights if start else stored and stored.hash
    adapting = adapters.wanted(settings)
    outline = stored.spec if stored else new_spec(settings, 1)
    opening.check_window(outline, settings)
    if not stored:
        limits.check_new_model(outline, device, world.size)
    backend = opening.start_kernels(settings, device, outline.head_size)

    tokenizer, data = _load_data(settings, stored, start)
    with signals.memory_explained(settings):
        if stored:
            model = opening.open_stored(stored, settings, device, lambda: data.rows, bool(start))
        else:
            model = opening.new_model(new_spec(settings, tokenizer.vocab_size), settings)
    if adapting and stored and not start:
        adapter = adapters.from_settings(settings, _absolute(stored.name), stored.hash)
        adapters.attach(model, adapter, settings.seed)
    settings = _with_absolute_paths(with_model_defaults(settings, model.spec), config)
    model.configure(settings)
    console.say(f"Model: {opening.describe(model)}; {tokenizer.kind} tokenizer")

    setup = Setup(
        cards.at_hand(device), world.size, config.stage, config.offload, config.grad_accum_dtype
    )
    costs = Costs(settings, Workload.of(model), setup)
    identity = Identity(
        data.fingerprints, first_weights or None, world.size, *asked, settings.reading
    )
    meeting.agree(_facts(settings, config, tokenizer, identity, start))
    if settings.batch_size == AUTO_BATCH:
        settings = _with_auto_batch(model, costs, device, len(data.rows), start, meeting)
    if start:
        resume.report_changes(settings, start)
    # From here on the split says it all, and stays valid on another number of processes.
    settings = dataclasses.replace(settings, global_batch=None)
    resumed_at = (start.progress.step, start.progress.windows) if start else (0, 0)
    forecast = Forecast(
        dataclasses.replace(costs, settings=settings), DataSize.of(data), resumed_at
    )
    shape = settings.batch_size, settings.grad_accum, world.rank, world.size
    sampler = Sampler(data.rows, settings.seed, *shape)
    return Job(forecast, config, device, backend, model, tokenizer, data, sampler, identity)


def _asked(parse: Parse, start: Checkpoint | None) -> Settings:
    settings = parse(None)
    proj_dir = str(folder_of(settings).path)
    if start:
        settings = resume.over_saved(settings, parse, start)
    if not settings.data_file:
        raise UserError("No training data. Pass --data_file with a text file, or wikitext-2.")
    return settings.with_choices(proj_dir=proj_dir)


def with_precision(
    settings: Settings, config: EngineConfig, card: hardware.Capability | None
) -> Settings:
    precision = hardware.choose_precision(settings.precision, card)
    if settings.precision == "auto":
        precision = config.allowed_precision(precision)
    if config.json and not config.stage:
        console.say(f"{config.label} has no ZeRO stage, so its settings run without DeepSpeed")
    return settings.with_choices(precision=precision)


def _with_stored(
    settings: Settings, start: Checkpoint | None, config: EngineConfig, world: World
) -> tuple[Settings, StoredModel | None]:
    """The weights to start from, and the settings with what those decide."""
    if start:
        stored = weights.read_model(str(start.folder), resume.base_of(settings), checked=True)
        settings = resume.inherit(settings, start, stored)
        settings = resume.keep_global_batch(settings, start, world.size)
        config.apply(settings.with_choices(grad_accum=settings.grad_accum), world.size)
        return settings, stored
    if not settings.load_model:
        return settings, None
    stored = opening.read_stored(settings)
    return settings.with_defaults(ctx_len=stored.ctx_len or settings.ctx_len), stored


def _load_data(
    settings: Settings, stored: StoredModel | None, start: Checkpoint | None
) -> tuple[Tokenizer, TrainingData]:
    if start and stored:
        tokenizer = resume.tokenizer_of(settings, stored, start)
    else:
        known = opening.vocabulary_of(stored) if stored else None
        tokenizer = loading.choose_tokenizer(settings, known)
    with resume.inheritance_explained(settings):
        data = loading.load_training_data(
            settings, tokenizer, stored.spec.vocab_size if stored else None
        )
    if start:
        resume.check_data(data.fingerprints, start)
    return tokenizer, data


def with_model_defaults(settings: Settings, spec: ModelSpec) -> Settings:
    if spec.spiking:
        settings = settings.with_defaults(dropout=0.03, adam_eps=4e-9)
    if spec.family == RWKV7:
        settings = settings.with_defaults(adam_eps=1e-18)
    if spec.family == GPT:  # only RWKV and SpikeGPT are trained with it, and others it harms
        settings = settings.with_defaults(logit_penalty=0.0)
    if settings.load_model:
        settings = settings.with_defaults(lr_init=advice.tuning_rates(settings)[0])
    if settings.save_every:
        settings = settings.with_defaults(epoch_save_frequency=0)
    return dataclasses.replace(
        settings.with_defaults(lr_final=default_lr_final(settings.lr_init)),
        model_type=spec.model_type,
        spike_embedding=spec.spike_embedding,
        n_layer=spec.n_layer,
        n_embd=spec.n_embd,
    )


def _with_absolute_paths(settings: Settings, config: EngineConfig) -> Settings:
    """So that config.yaml works from any folder."""
    named_tokenizer = (settings.tokenizer or "").lower() in vocabulary.NAMES
    paths = ("load_model", "base_model", "cache_dir") + (() if named_tokenizer else ("tokenizer",))
    return dataclasses.replace(
        settings,
        deepspeed=_absolute(config.name) or None,
        **{name: _absolute(value) for name in paths if (value := getattr(settings, name))},  # type: ignore[arg-type]
        **{flag: tuple(map(_absolute_source, getattr(settings, flag))) for flag in loading.SPLITS},  # type: ignore[arg-type]
    )


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.absolute()) if name and path.exists() else name


def _absolute_source(word: str) -> str:
    path = Path(word).expanduser()
    return word if not path.is_file() and named.parse(word, "train") else str(path.absolute())


def _with_auto_batch(
    model: Model,
    costs: Costs,
    device: torch.device,
    windows: int,
    start: Checkpoint | None,
    meeting: Meeting,
) -> Settings:
    settings, processes = costs.settings, meeting.world.size
    limit = batching.most_useful(settings, processes, windows)
    if start and start.identity.processes == processes:  # the same split gives the same bits
        limit = min(limit, resume.saved_settings(start).batch_size)
    largest = min(meeting.exchange("batch", batching.largest_here(model, costs, device, limit)))
    return batching.with_batch(settings, largest, processes)


def _facts(
    settings: Settings,
    config: EngineConfig,
    tokenizer: Tokenizer,
    identity: Identity,
    start: Checkpoint | None,
) -> dict[str, str]:
    facts = {"the checkpoint to resume": f"step {start.progress.step}" if start else "none"}
    facts["the tokenizer"] = tokenizer.fingerprint
    facts |= {f"the data of --{flag}": value for flag, value in identity.data.items()}
    facts["the weights of --load_model"] = str(identity.first_weights)
    facts["the ZeRO stage"] = str(config.stage)
    for name, flag in COMMANDS["finetune"].flags.items():
        if flag.group != "data" and name not in _LOCAL_SETTINGS.split():
            facts[f"--{name}"] = str(getattr(settings, name))
    return facts
