"""From flags to all that a run needs. What is slow or fallible comes before the process group."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from rwkvtrain.base import console, hardware
from rwkvtrain.base.errors import UserError
from rwkvtrain.config import recipe_file
from rwkvtrain.config.commands import COMMANDS
from rwkvtrain.config.recipe_file import Typed
from rwkvtrain.config.schedule import Schedule
from rwkvtrain.config.sections import DENSE, FIRST_READING, NF4
from rwkvtrain.config.settings import AUTO_BATCH, LATEST, Settings
from rwkvtrain.data import loading, training_data
from rwkvtrain.data.rows import Rows
from rwkvtrain.data.sampler import Sampler
from rwkvtrain.data.tokenization.added_tokens import Extended
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.data.training_data import TrainingData
from rwkvtrain.engine.rendezvous import Rendezvous, World
from rwkvtrain.engine.zero_config import EngineConfig
from rwkvtrain.inference import model_loading
from rwkvtrain.models import adapters, new_rows, nf4
from rwkvtrain.models.families import new_spec
from rwkvtrain.models.huggingface import HuggingFaceModel
from rwkvtrain.models.interface import Model
from rwkvtrain.models.io import opening, weights
from rwkvtrain.models.io.stored import StoredModel, address
from rwkvtrain.ops.backend import Backend
from rwkvtrain.planning import batching, cards
from rwkvtrain.planning.costs import Costs, Setup
from rwkvtrain.planning.forecast import DataSize, Forecast
from rwkvtrain.planning.out_of_memory import memory_explained
from rwkvtrain.planning.workload import Workload
from rwkvtrain.training import limits, resolve, resume
from rwkvtrain.training.checkpoint import Checkpoint, Identity
from rwkvtrain.training.run_folder import RunFolder, run_of

# Gives the settings, laid over those of an earlier run if it is handed them.
Parse = Callable[[Typed | None], Settings]


@dataclass(frozen=True)
class Job:
    settings: Settings  # resolved: nothing in them is still "auto" or left to a default
    recipe: str  # the same as config.yaml, where device and kernel stay open for the next machine
    schedule: Schedule
    forecast: Forecast  # derived from the settings, and only ever advice
    config: EngineConfig
    device: torch.device
    backend: Backend
    model: Model
    tokenizer: Tokenizer
    data: TrainingData
    sampler: Sampler
    identity: Identity


@dataclass(frozen=True)
class _Request:
    """What the flags, the launcher and any checkpoint ask for. Neither data nor model is loaded."""

    settings: Settings
    config: EngineConfig
    device: torch.device
    stored: StoredModel | None
    # Before a resume adjusts them to keep the global batch:
    batch_size: int
    grad_accum: int


def folder_of(settings: Settings) -> RunFolder:
    if settings.resume and settings.resume != LATEST and "proj_dir" not in settings.given:
        folder = RunFolder(run_of(Path(settings.resume).expanduser()))
        if folder.steps():
            return folder
    return RunFolder(Path(settings.proj_dir).expanduser().absolute())


def prepare(
    parse: Parse, start: Checkpoint | None, rendezvous: Rendezvous, training: bool = True
) -> Job:
    """Every process calls this, and all end up with the same job."""
    world = rendezvous.world
    request = _read_request(parse, start, world)
    backend = _start_kernels(request, world, training)
    vocabulary, data = _load_data(request.settings, request.stored, start)
    tokenizer = vocabulary.tokenizer
    model = _load_model(request, vocabulary, data, resuming=start is not None)
    with_defaults = resolve.with_model_defaults(request.settings, model.spec)
    asked = resolve.with_absolute_paths(with_defaults, request.config)
    model.configure(asked.runtime)
    console.say(f"Model: {opening.describe(model)}; {tokenizer.kind} tokenizer")

    identity = _identity(request, vocabulary, data, start, world)
    rendezvous.agree(_facts(asked, request.config, tokenizer, identity, start))
    setup = Setup.of(cards.at_hand(request.device), world.size, request.config)
    costs = Costs(asked, Workload.of(model), setup, ragged=data.chat)
    limits.check_compile(costs)
    recorded = _with_batch_split(model, costs, request.device, len(data.rows), start, rendezvous)
    if asked.compile and isinstance(model, HuggingFaceModel):  # after the trials of other shapes
        console.say("The blocks are compiled on first use, which may take a minute")
        model.compile_blocks()
    if start:
        resume.report_changes(recorded, start)
    settings = recorded.with_choices(device=request.device.type, kernel=backend.name)

    resumed_at = (start.progress.step, start.progress.windows) if start else (0, 0)
    rows, grouped_rows = data.rows, _grouped_rows(settings, data, start, world)
    return Job(
        settings=settings,
        recipe=recipe_file.dump(recorded),
        schedule=Schedule.of(settings, world.size, len(rows), rows.tokens_per_row, resumed_at),
        forecast=Forecast(
            dataclasses.replace(costs, settings=settings), DataSize.of(data), resumed_at
        ),
        config=request.config,
        device=request.device,
        backend=backend,
        model=model,
        tokenizer=tokenizer,
        data=data,
        sampler=Sampler(
            rows,
            settings.seed,
            batch_size=settings.batch_size,
            grad_accum=settings.grad_accum,
            rank=world.rank,
            processes=world.size,
            grouped_rows=grouped_rows,
        ),
        identity=dataclasses.replace(identity, grouped_rows=grouped_rows),
    )


def _read_request(parse: Parse, start: Checkpoint | None, world: World) -> _Request:
    typed = _asked(parse, start)
    device = hardware.choose_device(typed.device)
    config = EngineConfig.read(typed, on_cpu=device.type == "cpu")
    limits.check_step(typed, world.size)
    agreed = config.apply(typed, world.size)
    limits.check_step(agreed, world.size)  # the JSON may have set the batch
    limits.check_rates(agreed)
    precise = resolve.with_precision(agreed, config, hardware.capability(device))
    settings, stored = _with_stored(precise, start, config, world)
    return _Request(
        settings, config, device, stored, batch_size=agreed.batch_size, grad_accum=agreed.grad_accum
    )


def _start_kernels(request: _Request, world: World, training: bool) -> Backend:
    """After all the checks that need no data, so that a mistake costs no wait."""
    settings, stored = request.settings, request.stored
    adapters.wanted(settings.adapting, has_base=bool(settings.load_model))
    limits.check_combinations(settings, request.config.stage)
    if settings.quant == NF4:
        nf4.library()
    outline = stored.spec if stored else new_spec(settings.model, tokenizer_size=1)
    model_loading.check_window(outline, settings)
    if not stored:
        trains_on_host = training and request.device.type == "cpu"
        limits.check_new_model(outline, world.size if trains_on_host else None)
    return model_loading.start_kernels(settings, request.device, outline)


def _load_model(
    request: _Request, vocabulary: Extended, data: TrainingData, resuming: bool
) -> Model:
    settings, stored = request.settings, request.stored

    def probe_text() -> Rows:
        if stored and vocabulary.pieces:  # the data has ids that the model lacks as yet
            return opening.english_rows(model_loading.tokenizer_of(stored, settings))
        return data.rows

    with memory_explained(settings):
        if not stored:
            spec = new_spec(settings.model, vocabulary.tokenizer.vocab_size)
            return opening.new_model(spec, settings.model)
        dense = settings.with_choices(quant=DENSE)  # peft needs the layers as they came
        has_its_adapter = resuming or bool(resolve.continued_adapter(settings, stored))
        model = model_loading.open_stored(
            stored, dense, request.device, probe_text, keep_adapter=has_its_adapter
        )
        if vocabulary.pieces:
            new_rows.add(model, vocabulary.pieces)
        if not has_its_adapter and adapters.wanted(settings.adapting, has_base=True):
            base = address(stored.name)
            adapter = adapters.new_adapter(settings.adapting, base, stored.hash, vocabulary.pieces)
            adapters.attach(model, adapter, settings.seed)
        if settings.quant == NF4 and model.adapter:
            opening.quantize(model, request.device)
            model.adapter = dataclasses.replace(model.adapter, quant=NF4)
    return model


def _grouped_rows(
    settings: Settings, data: TrainingData, start: Checkpoint | None, world: World
) -> int:
    """The size of the steps that the order is cut into. A resume keeps it, and so the order."""
    if not settings.group_by_length:
        return 0
    if not data.chat:
        console.say("Windows of text are all of one length, so --group_by_length changes nothing")
        return 0
    now = settings.batch_size * settings.grad_accum * world.size
    first = start.identity.grouped_rows if start else now
    if first != now:
        console.warn(
            f"The rows stay grouped for a global batch of {first}, so one of {now} may have more "
            "padding."
        )
    return first


def _identity(
    request: _Request,
    vocabulary: Extended,
    data: TrainingData,
    start: Checkpoint | None,
    world: World,
) -> Identity:
    if start:
        first_weights, from_adapter = start.identity.first_weights, start.identity.from_adapter
    else:
        first_weights = request.stored.hash if request.stored else None
        from_adapter = bool(resolve.continued_adapter(request.settings, request.stored))
    return Identity(
        data=data.fingerprints,
        first_weights=first_weights,
        processes=world.size,
        asked_batch_size=request.batch_size,
        asked_grad_accum=request.grad_accum,
        reading=request.settings.reading,
        from_adapter=from_adapter,
        added_tokens=start.identity.added_tokens if start else vocabulary.listed,
    )


def _asked(parse: Parse, start: Checkpoint | None) -> Settings:
    settings = parse(None)
    proj_dir = str(folder_of(settings).path)
    if start:
        settings = resume.over_saved(settings, parse, start)
    if not settings.data_file:
        raise UserError("No training data. Pass --data_file with a text file, or wikitext-2.")
    return settings.with_choices(proj_dir=proj_dir)


def _with_stored(
    settings: Settings, start: Checkpoint | None, config: EngineConfig, world: World
) -> tuple[Settings, StoredModel | None]:
    """The weights to start from, and the settings with what those decide."""
    if start:
        stored = weights.read_model(
            str(start.folder), resume.base_of(settings, start), checked=True
        )
        settings = resume.inherit(settings, start, stored)
        settings = resume.keep_global_batch(settings, start, world.size)
        # Only for its refusal, should the JSON fix another accumulation than the one just chosen.
        config.apply(settings.with_choices(grad_accum=settings.grad_accum), world.size)
        return settings, stored
    if not settings.load_model:
        return settings, None
    stored = opening.read_stored(settings.model)
    if adapter := resolve.continued_adapter(settings, stored):
        console.say(f"Training goes on with the adapter {stored.name}, over {adapter.base}")
        settings = resolve.with_adapter(settings, adapter)
    if stored.reading == FIRST_READING and stored.tokenizer and stored.tokenizer.start_of_document:
        console.warn(
            f"{stored.name} was trained without BOS by an earlier release. This run adds it, as "
            "the tokenizer says, so its first losses may be higher."
        )
    return settings.with_defaults(ctx_len=stored.ctx_len or settings.ctx_len), stored


def _load_data(
    settings: Settings, stored: StoredModel | None, start: Checkpoint | None
) -> tuple[Extended, TrainingData]:
    size = stored.spec.vocab_size if stored else None
    if start and stored:
        vocabulary = Extended(resume.tokenizer_of(settings, stored, start))
    else:
        known = opening.vocabulary_of(stored) if stored else None
        tokenizer = loading.choose_tokenizer(settings.data, known)
        vocabulary = loading.with_added_tokens(settings.data, tokenizer, has_model=bool(stored))
    with resume.inheritance_explained(settings):
        data = training_data.load(settings.data, vocabulary.tokenizer, vocabulary.rows_needed(size))
    if start:
        resume.check_data(data.fingerprints, settings, start)
    return vocabulary, data


def _with_batch_split(
    model: Model,
    costs: Costs,
    device: torch.device,
    windows: int,
    start: Checkpoint | None,
    rendezvous: Rendezvous,
) -> Settings:
    settings, processes = costs.settings, rendezvous.world.size
    if settings.batch_size == AUTO_BATCH:
        limit = batching.most_useful(settings, processes, windows)
        if start and start.identity.processes == processes:  # the same split gives the same bits
            limit = min(limit, resume.saved_settings(start).batch_size)
        largest = min(
            rendezvous.exchange("batch", batching.largest_here(model, costs, device, limit))
        )
        settings = batching.with_batch(settings, largest, processes)
    # --batch_size and --grad_accum now give the global batch. If it were recorded as well, a resume
    # on another number of processes would find the three in conflict.
    return dataclasses.replace(settings, global_batch=None)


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
        if not flag.per_node:
            facts[f"--{name}"] = str(getattr(settings, name))
    return facts
