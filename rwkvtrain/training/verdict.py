"""A run's last lines: where its result is, and whether it is any better than its start."""

from rwkvtrain.base import console
from rwkvtrain.models.spec import GPT
from rwkvtrain.planning.forecast import Forecast
from rwkvtrain.training.checkpoint import Progress
from rwkvtrain.training.run_folder import RunFolder


def announce(progress: Progress, forecast: Forecast, folder: RunFolder) -> None:
    first, last, best = progress.first_valid_loss, progress.valid_loss, progress.best_valid_loss
    has_improved = best is not None and (first is None or best < first)
    if has_improved and progress.best_step not in (None, progress.step):
        console.say(f"Best validation: {best:.4f}, in {folder.checkpoint(progress.best_step or 0)}")
    if first is None or last is None:
        return
    if last <= first:
        console.say(f"Validation loss: {first:.4f} before, {last:.4f} after")
        return
    remedy = "Use the best checkpoint." if has_improved else "No checkpoint beats the start."
    console.warn(
        f"This run made the model worse: its validation loss rose from {first:.4f} to {last:.4f}. "
        f"{remedy} Likely causes: {'; '.join(_causes(forecast))}."
    )


def _causes(forecast: Forecast) -> list[str]:
    settings, passes, causes = forecast.settings, forecast.schedule.passes, []
    if settings.logit_penalty and forecast.costs.work.spec.family == GPT:
        causes.append("--logit_penalty, which this family was not trained with (try 0)")
    if passes > 2:
        causes.append(f"{passes:,.0f} passes over the same data (try --passes 1)")
    causes.append(f"too high a rate (try --lr_init {settings.lr_init / 5:.2g})")
    if not (settings.warmup_steps or settings.warmup_tokens):
        causes.append("no warm-up (try --warmup_steps)")
    causes.append("training data unlike the validation data (see `rwkvtrain prepare --show 3`)")
    return causes
