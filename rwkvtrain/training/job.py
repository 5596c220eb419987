"""Set a run up on this machine. What is slow or fallible comes before the process group."""

import dataclasses
from dataclasses import dataclass

import torch

from rwkvtrain.base import console, hardware
from rwkvtrain.base.provenance import Provenance
from rwkvtrain.config import recipe_file
from rwkvtrain.config.commands import COMMANDS
from rwkvtrain.config.flags import Arguments
from rwkvtrain.config.schedule import Schedule
from rwkvtrain.config.sections import DENSE, NF4
from rwkvtrain.config.settings import Settings
from rwkvtrain.data.examples import Examples, differ_in_length
from rwkvtrain.data.packing import Packer
from rwkvtrain.data.readers.prompts import Prompt
from rwkvtrain.data.sampler import Sampler
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.data.training_data import TrainingData
from rwkvtrain.engine import packing
from rwkvtrain.engine.base import Engine
from rwkvtrain.engine.capture import start_graphs
from rwkvtrain.engine.prefetch import Prefetcher
from rwkvtrain.engine.rendezvous import Rendezvous
from rwkvtrain.engine.zero_config import DeepSpeedConfig
from rwkvtrain.inference import model_loading
from rwkvtrain.models import (
    adapters,
    building,
    lora,
    new_embeddings,
    nf4,
    quantization,
    untrained_tokens,
)
from rwkvtrain.models.families import new_spec
from rwkvtrain.models.interface import Model
from rwkvtrain.models.io import opening
from rwkvtrain.models.objective import Objective
from rwkvtrain.models.preference import objective_for
from rwkvtrain.models.spec import ModelSpec
from rwkvtrain.ops.backend import Backend
from rwkvtrain.planning import batching, cards
from rwkvtrain.planning.batch_layout import BatchLayout
from rwkvtrain.planning.costs import Costs
from rwkvtrain.planning.forecast import DataSize, Forecast
from rwkvtrain.planning.out_of_memory import memory_explained
from rwkvtrain.planning.workload import Workload
from rwkvtrain.training import inputs, limits, resolve, resume
from rwkvtrain.training.checkpoint import Checkpoint, Progress, RunIdentity
from rwkvtrain.training.resolve import ModelMetadata, Resolved, Sizes

_MAX_TRAINED_EMBEDDINGS = 1024  # an adapter holds one range of ids, so also those in between


@dataclass(frozen=True)
class Job:
    settings: Settings  # as resolved, and with the device and the kernels in use
    schedule: Schedule
    layout: BatchLayout
    forecast: Forecast  # the planned memory and time
    ds_config: DeepSpeedConfig
    device: torch.device
    backend: Backend
    objective: Objective
    tokenizer: Tokenizer
    data: TrainingData
    sampler: Sampler
    sample_prompts: list[Prompt]
    identity: RunIdentity
    # The trainer keeps these two up to date.
    progress: Progress
    provenance: Provenance

    @property
    def model(self) -> Model:
        return self.objective.model


class LocalEnvironment:
    """This machine, for a real run. It keeps what it loads for its answers."""

    def __init__(self, rendezvous: Rendezvous, training: bool) -> None:
        self._rendezvous, self._training = rendezvous, training
        self.processes = rendezvous.world.size
        self._objective: Objective | None = None

    def capability(self, settings: Settings) -> hardware.Capability | None:
        self.device = hardware.choose_device(settings.device)
        return hardware.capability(self.device)

    def model_metadata(
        self, settings: Settings, resume_from: Checkpoint | None
    ) -> ModelMetadata | None:
        self.stored = inputs.read_stored(settings, resume_from)
        return inputs.metadata_of(self.stored) if self.stored else None

    def load_data_and_model(
        self, settings: Settings, spec: ModelSpec, resume_from: Checkpoint | None
    ) -> Sizes:
        if settings.quant == NF4:
            nf4.library()  # if it is missing, say so before any wait
        if not self.stored:
            trains_on_host = self._training and self.device.type == "cpu"
            limits.check_new_model(spec, self.processes if trains_on_host else None)
        self.backend = model_loading.start_kernels(settings, self.device, spec)
        known = opening.vocabulary_of(self.stored) if self.stored else None
        self.vocabulary, self.data = inputs.load_data(settings, known, resume_from)
        standalone = inputs.metadata_of(self.stored).standalone_adapter if self.stored else None
        self.continues_adapter = bool(resolve.continued_adapter(settings, standalone))
        with memory_explained(settings):
            self.model = self._load_model(settings, bool(resume_from) or self.continues_adapter)
        console.say(f"Model: {opening.describe(self.model)}; {self.tokenizer.kind} tokenizer")
        for part in self.model.left_out():
            console.warn(f"This run and its exports will lack {part}.")
        for part in self.model.not_trained():
            console.say(f"Not trained: {part}")
        self._rendezvous.agree(self._inputs_by_name(settings, resume_from))
        return Sizes(
            DataSize.of(self.data, settings.seed),
            Workload.of(self.model),
            cards.detect(self.device),
        )

    def largest_batch(self, costs: Costs, limit: int) -> int:
        own_largest = batching.largest_local_batch(self.objective(costs), costs, self.device, limit)
        return min(self._rendezvous.all_gather("batch", own_largest))

    def objective(self, costs: Costs) -> Objective:
        """The run's one objective, from settings that have the model's defaults."""
        if not self._objective:
            settings = costs.settings
            self.model.configure(settings.runtime)
            self._fuse(settings, costs.cluster.zero_stage)
            self._objective = objective_for(self.model, settings.objective_config)
        return self._objective

    def _fuse(self, settings: Settings, zero_stage: int) -> None:
        if not settings.with_overrides(kernel=self.backend.name).fuses_layers:
            return
        names = self.model.fuse(self.backend, self.device, hardware.DTYPES[settings.precision])
        if zero_stage < 3 and lora.fuse(self.model.network):
            names = [*names, "LoRA"]
        if names:
            console.say(f"Fused: {', '.join(names)}; checked against the model's own code")

    @property
    def tokenizer(self) -> Tokenizer:
        return self.vocabulary.tokenizer

    def first_weights(self, resume_from: Checkpoint | None) -> str | None:
        if resume_from:
            return resume_from.identity.first_weights
        return self.stored.hash if self.stored else None

    def _load_model(self, settings: Settings, has_its_adapter: bool) -> Model:
        stored, new_tokens = self.stored, self.vocabulary.old_ids_by_new_id
        if not stored:
            spec = new_spec(settings.model, self.tokenizer.vocab_size)
            return building.from_scratch(spec, settings.model)

        def probe_text() -> Examples:
            if new_tokens:  # the data has ids that the model lacks as yet
                return opening.english_examples(model_loading.tokenizer_of(stored, settings))
            return self.data.examples

        dense = settings.with_overrides(quant=DENSE)  # peft needs the layers as they came
        model = model_loading.open_stored(
            stored, dense, self.device, probe_text, keep_adapter=has_its_adapter
        )
        if new_tokens:
            new_embeddings.add(model, new_tokens)
        if not has_its_adapter and settings.adapter_config.wanted:
            may_train = bool(settings.lora_rank) and not settings.lora_targets
            trained_token_ids = [*new_tokens, *self._untrained_special_tokens(model, may_train)]
            adapter = adapters.new_adapter(
                settings.adapter_config, stored.lineage, trained_token_ids
            )
            adapters.attach(model, adapter, settings.seed)
        elif model.adapter and self.continues_adapter and not model.adapter.new_ids:
            self._untrained_special_tokens(model, may_train=False)
        if settings.quant == NF4 and model.adapter:
            quantization.quantize(model, self.device)
            model.adapter = dataclasses.replace(model.adapter, quant=NF4)
        return model

    def _untrained_special_tokens(self, model: Model, may_train: bool) -> list[int]:
        """Their embeddings have to train beside a LoRA, or the model could not end a turn."""
        if not (chat := self.data.first_chat):
            return []
        untrained = untrained_tokens.find(model, self.tokenizer, chat[0].tolist())
        if not (
            untrained := [
                token for token in untrained if token not in self.vocabulary.old_ids_by_new_id
            ]
        ):
            return []
        names, all_ids = (
            self.tokenizer.decode(untrained),
            [*untrained, *self.vocabulary.old_ids_by_new_id],
        )
        if may_train and max(all_ids) - min(all_ids) - len(all_ids) < _MAX_TRAINED_EMBEDDINGS:
            console.say(
                f"The base never learned {names}, so their embeddings train beside the LoRA, which "
                "then exports only merged. With --lora_targets, they do not."
            )
            return untrained
        console.warn(
            f"The base never learned {names}, and this adapter cannot teach it to end its answers "
            "so. Start from a model that was tuned for chat, or train in full."
        )
        return []

    def _inputs_by_name(self, settings: Settings, resume_from: Checkpoint | None) -> dict[str, str]:
        """What all processes must have in common."""
        found = {
            "the checkpoint to resume": f"step {resume_from.progress.step}"
            if resume_from
            else "none"
        }
        found["the tokenizer"] = self.tokenizer.fingerprint
        found |= {f"the data of --{flag}": x for flag, x in self.data.fingerprints.items()}
        found["the weights of --load_model"] = str(self.first_weights(resume_from))
        found["the kind of model"] = self.model.spec.variant
        # If only some ranks had `auto`, they would wait for the others in the batch search.
        found["--batch_size"] = str(settings.batch_size)
        return found


def prepare(
    arguments: Arguments,
    resume_from: Checkpoint | None,
    rendezvous: Rendezvous,
    training: bool = True,
) -> Job:
    """Every process calls this, and all end up with the same job."""
    environment, world = LocalEnvironment(rendezvous, training), rendezvous.world
    resolved = resolve.resolve(arguments, resume_from, environment)
    rendezvous.agree(_settings_by_name(resolved), topic="resolved")
    # config.yaml leaves the device and the kernels open, for the next machine.
    forecast = resolved.forecast.with_settings(
        device=environment.device.type, kernel=environment.backend.name
    )
    settings, schedule = forecast.settings, forecast.schedule
    objective = environment.objective(forecast.costs)
    environment.model.kernel, environment.model.tokenizer = settings.kernel, environment.tokenizer
    environment.model.data_version = settings.data_version
    if settings.compile:  # after the batch search, whose other shapes would each be compiled
        environment.model.compile_blocks()
    identity = RunIdentity(
        data=environment.data.fingerprints,
        first_weights=environment.first_weights(resume_from),
        processes=world.size,
        asked_batch_size=resolved.asked.batch_size,
        asked_grad_accum=resolved.asked.grad_accum,
        data_version=settings.data_version,
        grouping_batch_size=_grouping_batch_size(schedule, environment.data, resume_from),
        from_adapter=resume_from.identity.from_adapter
        if resume_from
        else environment.continues_adapter,
        added_tokens=resume_from.identity.added_tokens
        if resume_from
        else environment.vocabulary.added_tokens_fingerprint,
    )
    provenance = Provenance(
        recipe_file.as_record(resolved.settings),
        data=identity.data,
        first_weights=identity.first_weights,
        from_adapter=identity.from_adapter,
    )
    progress = Progress()
    if resume_from:
        progress, provenance = resume.carried_over(resume_from, provenance, schedule)
    return Job(
        settings=settings,
        schedule=schedule,
        layout=forecast.costs.layout,
        forecast=forecast,
        ds_config=resolved.ds_config,
        device=environment.device,
        backend=environment.backend,
        objective=objective,
        tokenizer=environment.tokenizer,
        data=environment.data,
        sampler=Sampler(
            environment.data.examples,
            settings.seed,
            batch_size=settings.batch_size,
            grad_accum=settings.grad_accum,
            rank=world.rank,
            processes=world.size,
            grouping_batch_size=identity.grouping_batch_size,
        ),
        sample_prompts=resolved.sample_prompts,
        identity=identity,
        progress=progress,
        provenance=provenance,
    )


def start_batches(job: Job, engine: Engine) -> Prefetcher:
    """Settle the batches' shapes on the running engine: packed or padded, replayed or eager."""
    packer = _checked_packer(job, engine)
    packed_shapes = packer.shapes if packer else ()
    is_padded = job.layout.is_variable_length and not packer
    if job.device.type == "cuda":
        outside_bytes = job.forecast.costs.bytes_outside_graphs()
        console.say(start_graphs(engine, job.settings, packed_shapes, is_padded, outside_bytes))
    return Prefetcher(dataclasses.replace(job.sampler, packer=packer), job.objective, job.device)


def _checked_packer(job: Job, engine: Engine) -> Packer | None:
    layout, settings = job.layout, job.settings
    if not (packer := layout.packer):
        if layout.why_padded:
            console.say(f"Packing: off; {layout.why_padded}")
        return None
    why_not = packing.why_check_fails(
        job.model, settings, layout.max_length, job.device, engine.infer
    )
    if engine.all_reduce_sum(why_not is not None)[0]:
        why_not = why_not or "another process could not pack"
        packing.refuse_if_required(settings, why_not)
        console.warn(
            f"Packing: off; {why_not}. Padding takes more memory than was planned: to plan for it, "
            "pass --packing off."
        )
        return None
    shapes = ""
    if packer.shapes:
        shapes = f", in {console.count(len(packer.shapes), 'shape')}"
        shapes += f"; about {packer.padding_fraction:.1%} of the positions are spare"
    console.say(f"Packing: on; up to {packer.max_tokens:,} tokens in a batch{shapes}")
    return packer


def _settings_by_name(resolved: Resolved) -> dict[str, str]:
    """Those that all processes must have in common."""
    found = {"the ZeRO stage": str(resolved.ds_config.zero_stage)}
    for name, flag in COMMANDS["finetune"].flags.items():
        if not flag.per_node:
            found[f"--{name}"] = str(getattr(resolved.settings, name))
    return found


def _grouping_batch_size(
    schedule: Schedule, data: TrainingData, resume_from: Checkpoint | None
) -> int:
    """The global batch that --group_by_length sorts for, or 0. A resume keeps the first."""
    if not schedule.settings.group_by_length:
        return 0
    if not differ_in_length(data.examples):
        console.say("Windows of text are all of one length, so --group_by_length changes nothing")
        return 0
    now = schedule.global_batch
    first = resume_from.identity.grouping_batch_size if resume_from else now
    if first != now:
        console.warn(
            f"The examples stay grouped for a global batch of {first}, so one of {now} may have "
            "more padding."
        )
    return first
