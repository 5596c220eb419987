"""Tell RWKV-4 from SpikeGPT. Their keys are the same, but only one reading predicts text well."""

import math
from collections.abc import Callable

import torch
from torch import nn

from rwkvtrain.base import console
from rwkvtrain.base.mapped import MappedFiles
from rwkvtrain.config.sections import ModelConfig, RuntimeConfig
from rwkvtrain.data.rows import IGNORE, Row, Rows, collate
from rwkvtrain.models.io.weights import StoredModel
from rwkvtrain.models.loss import sliced_loss
from rwkvtrain.models.spec import ModelSpec
from rwkvtrain.models.stack import LanguageModel

WINDOWS, LENGTH = 4, 256
CLEAR_MARGIN = 0.1  # nats per token


def choose_reading(
    stored: StoredModel,
    config: ModelConfig,
    runtime: RuntimeConfig,
    device: torch.device,
    rows: Callable[[], Rows | None],
) -> ModelSpec:
    """The best reading that the flags allow. `rows` supplies text, if any is needed."""
    if len(stored.spec.readings()) == 1 or (stored.recorded and stored.spec.agrees_with(config)):
        return stored.spec
    allowed = [spec for spec in stored.spec.readings() if spec.agrees_with(config)]
    if not (text := rows()):
        return allowed[0]
    losses = _score_readings(stored, runtime, device, _sample(text))
    scores = "; ".join(f"{spec.reading} {loss:.2f}" for spec, loss in losses.items())
    chosen, best = (min(specs, key=losses.__getitem__) for specs in (allowed, list(losses)))
    if losses[best] > math.log(stored.spec.vocab_size):
        console.warn(
            f"No reading of {stored.name} predicts this text better than chance ({scores}), so it "
            f"is taken as {allowed[0].reading}. Check --tokenizer and --model_type."
        )
        return allowed[0]
    if losses[chosen] > losses[best] + CLEAR_MARGIN:
        console.warn(
            f"{stored.name} is read as {chosen.reading}, as asked, but it scores clearly better "
            f"as {best.reading}. Losses: {scores}. Leave out --model_type to take the best."
        )
    elif len(allowed) > 1:
        console.say(f"Reading {stored.name} as {chosen.reading}, which scores best: {scores}")
        if any(losses[spec] < losses[chosen] + CLEAR_MARGIN for spec in allowed if spec != chosen):
            console.warn("That was close. If you know, set --model_type and --spike_embedding.")
    return chosen


def _sample(rows: Rows) -> Row:
    count = min(len(rows), max(WINDOWS, round(WINDOWS * LENGTH / rows.tokens_per_row)))
    picked = []
    for index in range(count):
        inputs, targets = rows.row(index * len(rows) // count)
        # Rows may open with tokens that are not scored, such as a long question.
        start = max(0, int((targets != IGNORE).argmax()) - LENGTH // 2)
        picked.append((inputs[start : start + LENGTH], targets[start : start + LENGTH]))
    return collate(picked)


def _score_readings(
    stored: StoredModel, runtime: RuntimeConfig, device: torch.device, sample: Row
) -> dict[ModelSpec, float]:
    losses = {}
    for spec in stored.spec.readings():
        model = LanguageModel.from_weights(spec, stored.weights).eval()
        model.kernel, model.t_max = runtime.kernel, runtime.t_max
        losses[spec] = _mean_loss(model, device, sample)
    torch.cuda.empty_cache()  # or the plan would count torch's spare blocks as taken
    return losses


@torch.no_grad()
def _mean_loss(model: LanguageModel, device: torch.device, sample: Row) -> float:
    """With one block on the device at a time: a model for LoRA or ZeRO-3 may not fit it whole."""
    inputs, targets = (torch.from_numpy(array).to(device) for array in sample)
    files = MappedFiles()
    for module in (model.emb, *model.blocks, model.ln_out):
        _place_only_while_running(module, device, files)
    hidden, _ = model.hidden(inputs)
    backend, head = model.compute(hidden).backend, model.head.weight.to(device, torch.float32)
    _, entropy = sliced_loss(backend, hidden, head, targets, penalty=0.0, scale=0.0)
    return (entropy / (targets != IGNORE).sum()).nan_to_num(math.inf).item()


def _place_only_while_running(module: nn.Module, device: torch.device, files: MappedFiles) -> None:
    mapped = {parameter: parameter.data for parameter in module.parameters()}

    def place(*_: object) -> None:
        for parameter, weight in mapped.items():
            parameter.data = weight.to(device, torch.float32)

    def release(*_: object) -> None:
        for parameter, weight in mapped.items():
            parameter.data = weight
            files.release(weight)

    module.register_forward_pre_hook(place)
    module.register_forward_hook(release)
