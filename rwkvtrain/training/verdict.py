"""A run's last lines: where its result is, and whether it is any better than its start."""

import math

from rwkvtrain.base import console
from rwkvtrain.base.provenance import Provenance
from rwkvtrain.evaluation import task_score
from rwkvtrain.evaluation.scoring import perplexity
from rwkvtrain.models.families import family_of
from rwkvtrain.planning.forecast import Forecast
from rwkvtrain.training.checkpoint import Progress
from rwkvtrain.training.ending import Result
from rwkvtrain.training.run_folder import RunFolder
from rwkvtrain.training.state import RunState


def announce(result: Result, run: RunState, forecast: Forecast) -> None:
    progress = run.progress
    is_validated = progress.first_valid_loss is not None and progress.valid_loss is not None
    has_reward = "reward" in run.provenance.data
    _compare_tests(result, forecast, may_warn=not (is_validated or has_reward))
    if has_reward:
        _compare_rewards(run.provenance, forecast)
    else:
        _compare_validations(progress, forecast, run.folder)
    if run.provenance.after and (caveat := run.provenance.overlap_caveat):
        console.say(caveat)
    lines = [line for line in result.history if line["step"] <= run.provenance.step]
    run.engine.objective.review(lines, forecast.validated_examples, forecast.settings.lr_init)


def _compare_rewards(run: Provenance, forecast: Forecast) -> None:
    for split, title in (("valid", "Validation"), ("test", "Test")):
        before, after = (scores.get(f"{split}_reward") for scores in (run.before, run.after))
        if before is None or after is None:
            continue
        shown = (task_score.shown(scores, f"{split}_") for scores in (run.before, run.after))
        console.say("{} reward: {} before, {} after".format(title, *shown))
        errors = (scores.get(f"{split}_reward_stderr") or 0 for scores in (run.before, run.after))
        if abs(after - before) <= 2 * math.hypot(*errors):
            console.say("  That is within two standard errors. Hold out more, or train for longer.")
        elif after < before:
            cure = f"--lr_init {forecast.settings.lr_init / 5:.2g}"
            console.warn(f"This run made the model worse at its task. Try {cure}.")


def _compare_tests(result: Result, forecast: Forecast, may_warn: bool) -> None:
    before, after = result.test_loss_before, result.test_loss
    if before is None or after is None:
        return
    first, last = (perplexity(loss) or math.inf for loss in (before, after))
    others = f"perplexity {first:,.2f} to {last:,.2f}"
    if result.test_bits_per_byte_before and result.test_bits_per_byte:
        bits = f"{result.test_bits_per_byte_before:.4f} to {result.test_bits_per_byte:.4f}"
        others += f", bits per byte {bits}"
    others = f" ({others})" if forecast.settings.declaration.has_perplexity else ""
    console.say(f"Test loss: {before:.4f} before, {after:.4f} after{others}")
    if may_warn and after > before:
        console.warn(
            f"This run made the model worse: its test loss rose from {before:.4f} to {after:.4f}. "
            f"Likely causes: {'; '.join(_causes(forecast, 'test'))}."
        )


def _compare_validations(progress: Progress, forecast: Forecast, folder: RunFolder) -> None:
    first, last, best = progress.first_valid_loss, progress.valid_loss, progress.best_valid_loss
    has_improved = best is not None and (first is None or best < first)
    if has_improved and (step := progress.best_step) and step != progress.step and last != best:
        is_kept = step in folder.steps()
        place = f"in {folder.checkpoint(step)}" if is_kept else f"at step {step}, which is not kept"
        console.say(f"Best validation: {best:.4f}, {place}")
    if first is None or last is None:
        return
    if last <= first:
        console.say(f"Validation loss: {first:.4f} before, {last:.4f} after")
        return
    remedy = "Use the best checkpoint." if has_improved else "No checkpoint beats the start."
    console.warn(
        f"This run made the model worse: its validation loss rose from {first:.4f} to {last:.4f}. "
        f"{remedy} Likely causes: {'; '.join(_causes(forecast, 'validation'))}."
    )


def _causes(forecast: Forecast, held_out: str) -> list[str]:
    settings, passes, causes = forecast.settings, forecast.schedule.passes, []
    family_defaults = family_of(forecast.costs.model_stats.spec).defaults
    if settings.logit_penalty and family_defaults.get("logit_penalty") == 0:
        causes.append("--logit_penalty, which this family was not trained with (try 0)")
    if passes > 2:
        causes.append(f"{passes:,.0f} passes over the same data (try --passes 1)")
    causes.append(f"too high a rate (try --lr_init {settings.lr_init / 5:.2g})")
    if not (settings.warmup_steps or settings.warmup_tokens):
        causes.append("no warm-up (try --warmup_steps)")
    causes.append(f"training data unlike the {held_out} data (see `rwkvtrain prepare --show 3`)")
    return causes
