"""What a resume has changed: say so, record it, and drop the scores that no longer apply."""

import dataclasses
from typing import Any

from rwkvtrain.base import console
from rwkvtrain.base.errors import UserError
from rwkvtrain.base.provenance import Change, Provenance
from rwkvtrain.base.run_record import RunRecord, has_score
from rwkvtrain.config import recipe_file
from rwkvtrain.config.flag import OnResume
from rwkvtrain.config.flag_table import FLAGS, LATEST
from rwkvtrain.config.schedule import Schedule
from rwkvtrain.config.sections import DENSE
from rwkvtrain.config.settings import Settings
from rwkvtrain.training.checkpoint import Checkpoint, Progress

_REPORTED = [name for name, flag in FLAGS.items() if flag.on_resume is OnResume.REPORTED]
# The groups of flags that say how the steps are taken, and not what is scored or kept.
_UPDATE_FLAG_GROUPS = ("optimizer", "adapter")
_TRAINING_FLAG_GROUPS: tuple[str, ...] = (
    *_UPDATE_FLAG_GROUPS,
    "length",
    "batch",
    "packing",
    "device",
    "engine",
)
_ROLLOUT_FLAG_GROUPS = ("reward", "samples", "temperature", "answer")
_LR_FLAGS = ("lr_init", "lr_final", "lr_schedule", "warmup_steps", "warmup_tokens")
_KIND_OF_RUN = ("objective", "lora_rank", "tune_state", "quant", "optimizer", "seed")
_NOTABLE_LIFT = 1.5  # of the learning rate, from one step to the next


def review_changes(
    settings: Settings, schedule: Schedule, resume_from: Checkpoint, processes: int
) -> None:
    """Say what differs from the checkpoint. A finished run's result keeps its own settings."""
    changes = _changes(settings, schedule, resume_from)
    if schedule.steps == resume_from.progress.step:
        _refuse_relabelling(changes, resume_from, processes)
        return
    for change in changes:
        if change.name == "global_batch":
            console.warn(
                f"The global batch changes from {change.before} to {change.after}. The data order "
                "and the learning rate's curve carry on."
            )
        else:
            console.say(f"Changed on resume: {change}")
    if any(x.name in _LR_FLAGS or FLAGS[x.name].group == "length" for x in changes):
        _announce_lr(schedule, resume_from)


def review_omissions(settings: Settings, schedule: Schedule, resume_from: Checkpoint) -> None:
    """A bare --resume in a full command also starts runs, so it may have been meant for another."""
    if settings.resume != LATEST or "data_file" in settings.inherited:
        return
    kept = {name: getattr(settings, name) for name in _KIND_OF_RUN if name in settings.inherited}
    left_out = " ".join(
        f"--{name}" if value is True else f"--{name} {value}"
        for name, value in kept.items()
        if value not in (getattr(Settings(), name), DENSE)
    )
    if left_out and schedule.steps == resume_from.progress.step:
        raise UserError(
            f"The run in {settings.proj_dir} has ended, and was trained with {left_out}, which "
            "this command leaves out. For a run without that, choose another --proj_dir. "
            f"To open this one, pass --resume {settings.proj_dir}."
        )
    if left_out:
        console.say(f"The run keeps its {left_out}, which this command leaves out")


def _changes(settings: Settings, schedule: Schedule, resume_from: Checkpoint) -> list[Change]:
    pairs = {x: (getattr(resume_from.settings, x), getattr(settings, x)) for x in _REPORTED}
    pairs["global_batch"] = resume_from.global_batch, schedule.global_batch
    step = resume_from.progress.step
    return [Change(step, name, old, new) for name, (old, new) in pairs.items() if old != new]


def _refuse_relabelling(changes: list[Change], resume_from: Checkpoint, processes: int) -> None:
    step, on_other_hardware = resume_from.progress.step, processes != resume_from.identity.processes
    for change in changes:
        follows_from_hardware = change.name == "global_batch" and on_other_hardware
        if FLAGS[change.name].group in _UPDATE_FLAG_GROUPS and not follows_from_hardware:
            what = "The global batch" if change.name == "global_batch" else f"--{change.name}"
            before, after = ("unset" if x is None else x for x in (change.before, change.after))
            raise UserError(
                f"{what} is {after}, but {resume_from.folder} was trained with {before}, "
                "and no step is left to take. For a new run with these flags, choose another "
                "--proj_dir. To train this one on, also ask for more than its "
                f"{console.count(step, 'step')}."
            )
    if any(FLAGS[change.name].group == "length" for change in changes):
        console.warn(
            f"The run has taken {console.count(step, 'step')}, which is the length that you ask "
            "for or more. Nothing is trained, and config.yaml keeps the length that it ran under."
        )


def _announce_lr(schedule: Schedule, resume_from: Checkpoint) -> None:
    progress, step = resume_from.progress, resume_from.progress.step
    earlier = dataclasses.replace(
        schedule,
        settings=resume_from.settings.schedule,
        global_batch=resume_from.global_batch,
        resume_point=schedule.resume_point._replace(anchor=progress.lr_anchor, is_finished=False),
    )
    last, first = earlier.lr(step), schedule.lr(step + 1)
    course = (
        f"was {last:.2e} at step {step:,}, is {first:.2e} at the next, and ends at "
        f"{schedule.lr(schedule.steps):.2e} at step {schedule.steps:,}"
    )
    is_asked_for = any(
        getattr(resume_from.settings, x) != getattr(schedule.settings, x) for x in _LR_FLAGS
    )
    is_warming_up = schedule.curve_point(step).warmed < 1
    if first > _NOTABLE_LIFT * last and not (is_asked_for or is_warming_up):
        console.warn(
            f"The learning rate jumps, as the schedule is laid out anew for the longer run: it "
            f"{course}. To go on without a jump, add --lr_schedule constant --lr_init {last:.3g}."
        )
    else:
        console.say(f"The learning rate {course}")


def carried_over(
    resume_from: Checkpoint, now: Provenance, settings: Settings, schedule: Schedule
) -> tuple[Progress, Provenance]:
    """The checkpoint's counters and scores, as far as they hold for the run `now`."""
    earlier, step = resume_from.provenance, resume_from.progress.step
    progress = dataclasses.replace(resume_from.progress, lr_anchor=schedule.resume_point.anchor)
    # The run's lines may still have the first loss.
    if progress.first_loss is None and not settings.samples_answers:
        lines = RunRecord.holding(resume_from.folder).lines()
        progress.first_loss = next(
            (x["loss"] for x in lines if x["step"] == 1 and "loss" in x), None
        )
    now = dataclasses.replace(now, step=step, changes=list(earlier.changes))
    if schedule.steps > step:
        changes = _changes(settings, schedule, resume_from)
        groups = _TRAINING_FLAG_GROUPS
        groups += _ROLLOUT_FLAG_GROUPS if settings.samples_answers else ()
        now.changes += [change for change in changes if FLAGS[change.name].group in groups]
    else:
        now.settings = as_trained(now.settings, recipe_file.as_record(resume_from.settings))
    if now.data["data_file"] != resume_from.identity.data["data_file"]:  # see `check_data`
        now.changes.append(Change(step, "data_file", "as first read", "as read today"))
    for name in earlier.code.keys() & now.code.keys():
        if earlier.code[name] != now.code[name]:
            console.warn(
                f"The code of {name} has changed since step {step}. The run takes the new."
            )
            now.changes.append(Change(step, "reward", f"{name} as it was", "changed code"))
    now.keep_comparable_scores(earlier)
    if now.scored_on("valid") != earlier.scored_on("valid"):
        what = (
            "reward" if now.data.get("reward") != earlier.data.get("reward") else "validation data"
        )
        console.say(f"Changed on resume: the {what}, so the best score starts afresh")
        if progress.best_step:
            progress.earlier_best_steps = [*progress.earlier_best_steps, progress.best_step]
        progress.best_valid_loss = progress.best_step = None
        progress.valid_loss = progress.first_valid_loss = None
        progress.valid_reward = progress.first_valid_reward = progress.best_valid_reward = None
        progress.best_scores = {}
        progress.since_best = 0
    if has_score(earlier.before, "test") and not has_score(now.before, "test"):
        console.say("Changed on resume: the test data, so the score before training is dropped")
    return progress, now


def as_trained(now: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """A launch that takes no step decides only what is scored, and where things are."""
    chosen = {
        name: saved if flag.group in _TRAINING_FLAG_GROUPS else now for name, flag in FLAGS.items()
    }
    return {name: record[name] for name, record in chosen.items() if name in record}
