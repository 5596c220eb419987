"""Set a run up on this machine. What is slow or fallible comes before the process group."""

from dataclasses import dataclass

import torch

from rwkvtrain.base import console
from rwkvtrain.base.provenance import Provenance
from rwkvtrain.config import recipe_file
from rwkvtrain.config.commands import COMMANDS
from rwkvtrain.config.flags import Arguments
from rwkvtrain.config.schedule import Schedule
from rwkvtrain.config.settings import Settings
from rwkvtrain.data.examples import differ_in_length
from rwkvtrain.data.readers.prompts import Prompt
from rwkvtrain.data.sampler import Sampler
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.data.training_data import TrainingData
from rwkvtrain.engine.rendezvous import Rendezvous
from rwkvtrain.engine.zero_config import DeepSpeedConfig
from rwkvtrain.models.interface import Model
from rwkvtrain.objectives.objective import Objective
from rwkvtrain.ops.backend import Backend
from rwkvtrain.planning.batch_layout import BatchLayout
from rwkvtrain.planning.forecast import Forecast
from rwkvtrain.rewards.task import Task
from rwkvtrain.training import changes, resolve
from rwkvtrain.training.checkpoint import Checkpoint, Progress, RunIdentity
from rwkvtrain.training.local_machine import LocalMachine
from rwkvtrain.training.resolve import Resolved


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
    task: Task  # which is false without a reward
    identity: RunIdentity
    # The trainer keeps these two up to date.
    progress: Progress
    provenance: Provenance

    @property
    def model(self) -> Model:
        return self.objective.model


def prepare(
    arguments: Arguments,
    resume_from: Checkpoint | None,
    rendezvous: Rendezvous,
    training: bool = True,
) -> Job:
    """Every process calls this, and all end up with the same job."""
    machine, world = LocalMachine(rendezvous, training), rendezvous.world
    resolved = resolve.resolve(arguments, resume_from, machine)
    rendezvous.agree(_settings_by_name(resolved), topic="resolved")
    # config.yaml leaves the device and the kernels open, for the next machine.
    in_use = {"device": machine.device.type, "kernel": machine.backend.name}
    settings = resolved.settings.with_overrides(**in_use)
    forecast = resolved.forecast.with_settings(**in_use, fuses_layers=settings.fuses_layers)
    schedule = forecast.schedule
    objective = machine.objective(settings, resolved.ds_config.zero_stage)
    if settings.compile:  # after the batch search, whose other shapes would each be compiled
        machine.model.compile_blocks()
    saved = resume_from.identity if resume_from else None
    added_tokens = machine.extended_tokenizer.added_tokens_fingerprint
    identity = RunIdentity(
        data=machine.data.fingerprints,
        first_weights=machine.initial_weights_hash(resume_from),
        processes=world.size,
        asked_batch_size=resolved.asked.batch_size,
        asked_grad_accum=resolved.asked.grad_accum,
        # Not for a new run on an earlier release's prefix, which every release reads alike.
        has_earlier_tokens=bool(saved and saved.has_earlier_tokens)
        and machine.data.has_earlier_tokens,
        rounds_passes=schedule.resume_point.rounds_passes,
        grouping_batch_size=_grouping_batch_size(settings, schedule, machine.data, resume_from),
        from_adapter=saved.from_adapter if saved else machine.continues_adapter,
        added_tokens=saved.added_tokens if saved else added_tokens,
    )
    provenance = Provenance(
        recipe_file.as_record(resolved.settings),
        data=identity.data,
        first_weights=identity.first_weights,
        from_adapter=identity.from_adapter,
        joins_records=identity.rounds_passes,
        cuts=machine.data.cuts,
        code=machine.task.hashes,
        seen_earlier=machine.seen_earlier,
    )
    length_stats = forecast.data.length_stats
    progress = Progress()
    if resume_from:
        progress, provenance = changes.carried_over(resume_from, provenance, settings, schedule)
    return Job(
        settings=settings,
        schedule=schedule,
        layout=forecast.costs.layout,
        forecast=forecast,
        ds_config=resolved.ds_config,
        device=machine.device,
        backend=machine.backend,
        objective=objective,
        tokenizer=machine.tokenizer,
        data=machine.data,
        sampler=Sampler(
            machine.data.examples,
            settings.seed,
            batch_size=settings.batch_size,
            grad_accum=settings.grad_accum,
            rank=world.rank,
            processes=world.size,
            grouping_batch_size=identity.grouping_batch_size,
            end=schedule.end,
            alone_above=length_stats.alone_above if length_stats else None,
        ),
        sample_prompts=resolved.sample_prompts,
        task=machine.task,
        identity=identity,
        progress=progress,
        provenance=provenance,
    )


def _settings_by_name(resolved: Resolved) -> dict[str, str]:
    """Those that all processes must have in common."""
    found = {"the ZeRO stage": str(resolved.ds_config.zero_stage)}
    for name, flag in COMMANDS["finetune"].flags.items():
        if not flag.per_node:
            found[f"--{name}"] = str(getattr(resolved.settings, name))
    return found


def _grouping_batch_size(
    settings: Settings, schedule: Schedule, data: TrainingData, resume_from: Checkpoint | None
) -> int:
    """The global batch that --group_by_length sorts for, or 0. A resume keeps the first."""
    if not settings.group_by_length:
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
