"""Set a run up: everything slow or fallible happens before the process group starts."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from rwkvtrain import checkpoint, console, hardware, recipes, resuming, stopping, tuning
from rwkvtrain.checkpoint import Checkpoint, Identity, Progress, Writer
from rwkvtrain.config import COMMANDS, Settings
from rwkvtrain.data import loading, named, vocabulary
from rwkvtrain.data.loading import TrainingData
from rwkvtrain.data.sampler import Sampler
from rwkvtrain.data.tokenizers import Tokenizer
from rwkvtrain.engine.base import Engine
from rwkvtrain.engine.feed import Feed
from rwkvtrain.engine.meeting import Meeting, World
from rwkvtrain.engine.start import start_engine
from rwkvtrain.engine.zero_config import EngineConfig
from rwkvtrain.errors import UserError
from rwkvtrain.models import adapters, opening, weights
from rwkvtrain.models.interface import Model
from rwkvtrain.models.loss import Objective
from rwkvtrain.models.spec import RWKV7, ModelSpec, new_spec
from rwkvtrain.recipes import Typed
from rwkvtrain.reporting import Reporter
from rwkvtrain.runfolder import RunFolder, run_of
from rwkvtrain.schedule import Schedule
from rwkvtrain.trainer import Result, Trainer

FINE_TUNING_LR, LORA_LR, STATE_LR = 3e-5, 2e-4, 1e-2
MANY_PASSES = 10
# These may differ between nodes; what they point to is compared by content instead.
_LOCAL_SETTINGS = (
    "load_model",
    "base_model",
    "deepspeed",
    "proj_dir",
    "resume",
    "wandb",
    "kernel",
    "t_max",
)

Parse = Callable[[Typed | None], Settings]


@dataclass(frozen=True)
class Job:
    settings: Settings
    config: EngineConfig
    model: Model
    tokenizer: Tokenizer
    data: TrainingData
    identity: Identity


def train(parse: Parse, started: float) -> Result:
    """`parse` gives the settings, laid over those of an earlier run if it is handed them."""
    settings, world = parse(None), World.from_environment()
    device = hardware.choose_device(settings.device)
    folder = RunFolder(_proj_dir(settings))
    with ExitStack() as stack:
        stack.enter_context(stopping.tied_to_launcher())
        lock = stack.enter_context(folder.claimed()) if world.rank == 0 else None
        with Meeting(world, settings.timeout) as meeting:
            start = folder.find_start(settings)
            if start and not settings.data_file:
                settings = parse(recipes.read(start.folder / checkpoint.CONFIG))
                device = hardware.choose_device(settings.device)
            job = _prepare(settings.with_choices(proj_dir=str(folder.path)), start, world, device)
            meeting.agree(_facts(job, start))
        settings, progress = job.settings, start.progress if start else Progress()
        shape = settings.batch_size, settings.grad_accum, world.rank, world.size
        sampler = Sampler(job.data.rows, settings.seed, *shape)
        sizes = len(job.data.rows), job.data.rows.tokens_per_row, sampler.global_batch
        schedule = Schedule(settings, *sizes, progress.step, progress.windows)

        stack.enter_context(stopping.memory_explained(settings))
        objective = Objective(job.model, settings.logit_penalty)
        engine = stack.enter_context(start_engine(objective, settings, job.config, world, device))
        if start:
            start.restore(engine)
        _announce(engine, schedule, start)
        if world.rank == 0:
            folder.begin(settings, progress.step)
        writer = Writer(engine, settings, job.model, job.tokenizer, job.identity, lock)
        stop = stack.enter_context(stopping.signals_deferred())
        with (
            Reporter(folder.metrics, schedule, progress) as reporter,
            Feed(sampler, device) as feed,
            tuning.tuned(opening.kernels(settings, device, job.model.spec.head_size).backend),
        ):
            parts = settings, schedule, job.data, feed, engine, progress, folder, writer, reporter
            result = Trainer(*parts, started).train(stop)
    if result.final:
        summary = f"{console.count(result.steps, 'step')}, {result.tokens:,} tokens"
        console.say(f"Done: {summary}{reporter.summary()}. The model is in {result.final}.")
        if progress.best_step not in (None, progress.step):
            console.say(f"Best validation: {folder.checkpoint(progress.best_step or 0)}")
    return result


def _proj_dir(settings: Settings) -> Path:
    if settings.resume and "proj_dir" not in settings.given:
        run = run_of(Path(settings.resume).expanduser())
        if RunFolder(run).steps():
            return run
    return Path(settings.proj_dir).expanduser().absolute()


def _prepare(
    settings: Settings, start: Checkpoint | None, world: World, device: torch.device
) -> Job:
    if not settings.data_file:
        raise UserError("No training data. Pass --data_file with a text file, or wikitext-2.")
    config = EngineConfig.read(settings, on_cpu=device.type == "cpu")
    settings = _with_precision(config.apply(settings, world.size), config, device)
    asked = settings.batch_size, settings.grad_accum
    first_weights = stored = None
    if start:
        stored = weights.read_model(str(start.folder), resuming.base_of(settings))
        first_weights = start.identity.first_weights
        settings = resuming.inherit(settings, start, stored)
        settings = resuming.keep_global_batch(settings, start, world.size)
        config.apply(settings.with_choices(grad_accum=settings.grad_accum), world.size)
    elif settings.load_model:
        stored = opening.read_stored(settings)
        first_weights = stored.hash
        settings = settings.with_defaults(ctx_len=stored.ctx_len or settings.ctx_len)
    adapting = adapters.wanted(settings)
    outline = stored.spec if stored else new_spec(settings, 1)
    opening.check_window(outline, settings)
    opening.start_kernels(settings, device, outline.head_size)

    if start and stored:
        tokenizer = resuming.tokenizer_of(settings, stored, start)
    else:
        known = opening.vocabulary_of(stored) if stored else None
        tokenizer = loading.choose_tokenizer(settings, known)
    spec = stored.spec if stored else new_spec(settings, tokenizer.vocab_size)
    data = loading.load_training_data(settings, tokenizer)
    if settings.segment_len and config.stage == 3 and data.train.corpus.facts.chat:
        raise UserError(
            "ZeRO-3 needs the same number of segments on every process, which chat data does not "
            "give. Drop --segment_len, or use zero2."
        )
    if start:
        resuming.check_data(data.fingerprints, start)
    with stopping.memory_explained(settings):
        if stored:
            model = opening.open_stored(stored, settings, device, lambda: data.rows, bool(start))
        else:
            model = opening.new_model(spec, settings)
    if adapting and stored and not start:
        adapter = adapters.from_settings(settings, _absolute(stored.name), stored.hash)
        adapters.attach(model, adapter, settings.seed)
    settings = _resolved(settings, model.spec, config)
    model.configure(settings)
    console.say(f"Model: {opening.describe(model)}; {tokenizer.kind} tokenizer")
    if start:
        resuming.report_changes(settings, start)
    identity = Identity(data.fingerprints, first_weights, world.size, *asked)
    return Job(settings, config, model, tokenizer, data, identity)


def _with_precision(settings: Settings, config: EngineConfig, device: torch.device) -> Settings:
    precision = hardware.choose_precision(settings.precision, hardware.capability(device))
    if settings.precision == "auto":
        precision = config.allowed_precision(precision)
    if config.json and not config.stage:
        console.say(f"{config.label} has no ZeRO stage, so its settings run without DeepSpeed")
    return settings.with_choices(precision=precision)


def _resolved(settings: Settings, spec: ModelSpec, config: EngineConfig) -> Settings:
    """With every default that depends on the model filled in, and paths that work anywhere."""
    if spec.spiking:
        settings = settings.with_defaults(dropout=0.03, adam_eps=4e-9)
    if spec.family == RWKV7:
        settings = settings.with_defaults(adam_eps=1e-18)
    if settings.load_model:
        rate = (
            LORA_LR if settings.lora_rank else STATE_LR if settings.tune_state else FINE_TUNING_LR
        )
        settings = settings.with_defaults(lr_init=rate)
    if settings.save_every:
        settings = settings.with_defaults(epoch_save_frequency=0)
    settings = settings.with_defaults(lr_final=float(f"{settings.lr_init / 10:.12g}"))
    named_tokenizer = (settings.tokenizer or "").lower() in vocabulary.NAMES
    paths = ("load_model", "base_model", "cache_dir") + (() if named_tokenizer else ("tokenizer",))
    return dataclasses.replace(
        settings,
        model_type=spec.model_type,
        spike_embedding=spec.spike_embedding,
        n_layer=spec.n_layer,
        n_embd=spec.n_embd,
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


def _facts(job: Job, start: Checkpoint | None) -> dict[str, str]:
    facts = {"the checkpoint to resume": f"step {start.progress.step}" if start else "none"}
    facts["the tokenizer"] = job.tokenizer.fingerprint
    facts |= {f"the data of --{flag}": value for flag, value in job.data.fingerprints.items()}
    facts["the weights of --load_model"] = str(job.identity.first_weights)
    facts["the ZeRO stage"] = str(job.config.stage)
    for name, flag in COMMANDS["finetune"].flags.items():
        if flag.group != "data" and name not in _LOCAL_SETTINGS:
            facts[f"--{name}"] = str(getattr(job.settings, name))
    return facts


def _announce(engine: Engine, schedule: Schedule, start: Checkpoint | None) -> None:
    settings, processes = schedule.settings, engine.world.size
    console.say(
        f"Engine: {engine.description}, {settings.precision}, "
        f"{console.count(processes, 'process', 'processes')} on {hardware.describe(engine.device)}"
    )
    tokens = round(schedule.windows_after(schedule.steps) * schedule.tokens_per_window)
    console.say(
        f"Run: {console.count(schedule.steps, 'step')} of {schedule.global_batch} windows x "
        f"{settings.ctx_len}; {tokens:,} tokens; {schedule.passes:.2f} passes over the data"
    )
    if schedule.passes > MANY_PASSES:
        console.warn(f"{schedule.passes:.0f} passes tend to memorise the data. See --passes.")
    if schedule.global_batch > schedule.windows_per_pass:
        console.warn(
            "One step takes more windows than the data has. Lower --batch_size or --ctx_len."
        )
    if schedule.warmup_windows > schedule.windows_after(schedule.steps):
        console.warn("The warm-up is longer than the run, so --lr_init is never reached.")
    if start:
        console.say(f"Resuming from {start.folder}, step {start.progress.step}")
