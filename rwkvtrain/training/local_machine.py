"""Load a run's kernels, data and model on this machine, as `resolve` asks for them."""

import itertools

from rwkvtrain.base import console, hardware
from rwkvtrain.config.sections import NF4
from rwkvtrain.config.settings import Settings
from rwkvtrain.data.examples import Examples
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.engine.rendezvous import Rendezvous
from rwkvtrain.evaluation import task_score, teachers
from rwkvtrain.generation import model_loading
from rwkvtrain.models import building, overflow
from rwkvtrain.models.adapters import nf4, untrained_tokens
from rwkvtrain.models.families import new_spec
from rwkvtrain.models.interface import Model
from rwkvtrain.models.io import opening
from rwkvtrain.models.io.stored import StoredModel
from rwkvtrain.models.spec import ModelSpec
from rwkvtrain.objectives.objective import Objective
from rwkvtrain.objectives.registry import make_objective
from rwkvtrain.planning import batching, cards
from rwkvtrain.planning.costs import Costs
from rwkvtrain.planning.forecast import DataSize
from rwkvtrain.planning.model_stats import ModelStats
from rwkvtrain.planning.out_of_memory import memory_explained
from rwkvtrain.rewards.task import Task
from rwkvtrain.training import earlier_runs, inputs, limits, resolve
from rwkvtrain.training.checkpoint import Checkpoint
from rwkvtrain.training.resolve import ModelMetadata, SizesAndDevice


class LocalMachine:
    """It keeps the model and the data that it loads, for `job.prepare`."""

    def __init__(self, rendezvous: Rendezvous, training: bool) -> None:
        self._rendezvous, self._training = rendezvous, training
        self.processes = rendezvous.world.size
        self._objective: Objective | None = None
        self._teacher_model: Model | None = None

    def choose_device(self, settings: Settings) -> hardware.Capability | None:
        self.device = hardware.choose_device(settings.device)
        return hardware.capability(self.device)

    def model_metadata(
        self, settings: Settings, resume_from: Checkpoint | None
    ) -> ModelMetadata | None:
        self.stored = inputs.read_stored(settings, resume_from)
        return inputs.metadata_of(self.stored) if self.stored else None

    def load_data_and_model(
        self, settings: Settings, spec: ModelSpec, resume_from: Checkpoint | None
    ) -> SizesAndDevice:
        if settings.quant == NF4:
            nf4.library()  # if it is missing, say so before any wait
        self.task = Task.load(settings.rewards)
        teacher = inputs.read_teacher(settings, resume_from)
        if not self.stored:
            trains_on_host = self._training and self.device.type == "cpu"
            limits.check_new_model(spec, self.processes if trains_on_host else None)
        self.backend = model_loading.start_kernels(settings, self.device, spec)
        model_vocabulary = opening.vocabulary_of(self.stored) if self.stored else None
        teachers_vocabulary = opening.vocabulary_of(teacher) if teacher else None
        self.extended_tokenizer, self.data = inputs.load_data(
            settings, model_vocabulary, resume_from, teachers_vocabulary
        )
        self.seen_earlier = self._splits_seen_earlier(settings, teacher, resume_from)
        if self.task:
            self._check_task(settings)
        standalone = inputs.metadata_of(self.stored).standalone_adapter if self.stored else None
        self.continues_adapter = bool(resolve.continued_adapter(settings, standalone))
        with memory_explained(settings.plan):
            self.model = self._load_model(settings, bool(resume_from) or self.continues_adapter)
        console.say(f"Model: {opening.describe(self.model)}; {self.tokenizer.kind} tokenizer")
        for part in self.model.left_out():
            console.warn(f"This run and its exports will lack {part}.")
        for part in self.model.not_trained():
            console.say(f"Not trained: {part}")
        self._saved_widened = resume_from.progress.widened if resume_from else None
        stats = ModelStats.of(self.model)
        if teacher:
            self.data.fingerprints["teacher_model"] = teacher.hash
            self._teacher_model = teachers.build(teacher, settings, self.tokenizer, self.device)
            stats = stats.with_teacher(self._teacher_model)
        self._rendezvous.agree(self._inputs_by_name(settings, resume_from))
        return SizesAndDevice(
            DataSize.of(self.data, settings.seed), stats, cards.detect(self.device)
        )

    def _splits_seen_earlier(
        self, settings: Settings, teacher: StoredModel | None, resume_from: Checkpoint | None
    ) -> list[str]:
        if resume_from and self.stored:
            return earlier_runs.splits_seen_before_resume(
                resume_from, self.stored, settings.data, self.data, self.tokenizer
            )
        models = [model for model in (self.stored, teacher) if model]
        return earlier_runs.splits_seen_by(models, settings.data, self.data, self.tokenizer)

    def _check_task(self, settings: Settings) -> None:
        splits = {"the validation data": self.data.valid, "--test_file": self.data.test}
        if settings.declaration.learns_from_rewards:
            splits["--data_file"] = self.data.examples
        for name, examples in splits.items():
            if examples:
                task_score.check(self.task, examples, name)
        self.data.fingerprints["reward"] = self.task.fingerprint(settings.rewards)

    def largest_batch(self, settings: Settings, costs: Costs, limit: int) -> int:
        objective = self.objective(settings, costs.cluster.zero_stage)
        if self._saved_widened is None:  # so that the search counts the memory of widened layers
            first = objective.collate([self.data.examples.example(0)])
            own = batching.overflowing_layers(objective, costs, self.device, first)
            by_rank = self._rendezvous.all_gather("widened", own)
            objective.widen(overflow.outermost(itertools.chain(*by_rank)))
        own_largest = batching.largest_local_batch(objective, costs, self.device, limit)
        return min(self._rendezvous.all_gather("batch", own_largest))

    def holds_one(self, settings: Settings, costs: Costs) -> bool:
        objective = self.objective(settings, costs.cluster.zero_stage)
        fits = bool(batching.largest_local_batch(objective, costs, self.device, limit=1))
        return all(self._rendezvous.all_gather("longest chat", fits))

    def objective(self, settings: Settings, zero_stage: int) -> Objective:
        """The run's one objective, from settings that have the model's defaults."""
        if not self._objective:
            settings = settings.with_overrides(kernel=self.backend.name)
            # Again, since the defaults of its family were known only once it was built.
            self.model.configure(settings.runtime)
            dtype = hardware.DTYPES[settings.precision]
            self.model.prepare_for(dtype)
            if settings.fuses_layers:
                building.fuse(
                    self.model, self.backend, self.device, dtype, with_lora=zero_stage < 3
                )
            teacher = None
            if self._teacher_model:
                teacher = teachers.on_device(self._teacher_model, settings, self.device)
            self._objective = make_objective(self.model, settings.objective_config, teacher)
            if settings.precision == "fp16":
                self._objective.widen(self._saved_widened or ())
        return self._objective

    @property
    def tokenizer(self) -> Tokenizer:
        return self.extended_tokenizer.tokenizer

    def initial_weights_hash(self, resume_from: Checkpoint | None) -> str | None:
        if resume_from:
            return resume_from.identity.first_weights
        return self.stored.hash if self.stored else None

    def _load_model(self, settings: Settings, has_its_adapter: bool) -> Model:
        stored = self.stored
        if not stored:
            source = building.New(
                new_spec(settings.model, self.tokenizer.vocab_size), settings.model
            )
            return building.build(source, settings.runtime, tokenizer=self.tokenizer)
        new_tokens = self.extended_tokenizer.old_ids_by_new_id

        def probe_examples() -> list[Examples]:
            if new_tokens:  # the data has ids that the model lacks as yet
                return opening.probe_texts(model_loading.tokenizer_of(stored, settings))
            return opening.probe_texts(self.tokenizer, self.data.examples)

        spec = opening.variant_of(
            stored, settings.model, settings.runtime, self.device, probe_examples
        )
        chat = self.data.first_chat
        chat_ids = chat[0].tolist() if chat else []
        adapter = None
        if settings.adapter_config.wanted and not has_its_adapter:
            adapter = building.NewAdapter(
                settings.adapter_config, stored.lineage, settings.seed, chat_ids
            )
        model = building.build(
            building.Stored(stored, spec, keep_adapter=has_its_adapter),
            settings.runtime,
            tokenizer=self.tokenizer,
            new_tokens=new_tokens,
            adapter=adapter,
            four_bits_on=self.device if settings.adapter_config.has_four_bit_base else None,
        )
        if self.continues_adapter and model.adapter and not model.adapter.new_ids:
            # Only for the warning: an adapter that exists can take no further rows.
            untrained_tokens.to_train(model, chat_ids, new_tokens, may_train=False)
        return model

    def _inputs_by_name(self, settings: Settings, resume_from: Checkpoint | None) -> dict[str, str]:
        """What all processes must have in common."""
        found = {
            "the checkpoint to resume": f"step {resume_from.progress.step}"
            if resume_from
            else "none"
        }
        found["the tokenizer"] = self.tokenizer.fingerprint
        found |= {f"the data of --{flag}": x for flag, x in self.data.fingerprints.items()}
        found["the weights of --load_model"] = str(self.initial_weights_hash(resume_from))
        found["the kind of model"] = self.model.spec.variant
        # If only some ranks had `auto`, they would wait for the others in the batch search.
        found["--batch_size"] = str(settings.batch_size)
        return found
