"""Decide whether a run uses CUDA graphs, and prove one replay before it does."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rwkvtrain.base import console, hardware
from rwkvtrain.base.errors import UserError, first_line
from rwkvtrain.config.settings import Settings
from rwkvtrain.engine import graphs
from rwkvtrain.engine.base import Engine
from rwkvtrain.engine.cuda_recorder import CudaRecorder
from rwkvtrain.engine.graphs import Batch, CapturedBatch
from rwkvtrain.engine.trainee import Trainee
from rwkvtrain.models.spec import GPT, ModelSpec

_NOISE = 0.02  # in place of zeros, during the check
_COMPARED = 4096  # numbers of each gradient, evenly spread
_TOLERANCE = 1e-2  # above what atomic sums do in 16 bits, and far below another batch or mask


@dataclass(frozen=True)
class Circumstances:
    on_gpu: bool
    stage: int
    spec: ModelSpec
    ragged: bool = False  # whether batches differ much in length


def obstacle(settings: Settings, given: Circumstances) -> str | None:
    """Why graphs are not even tried."""
    reasons = {
        "--cuda_graphs is off": settings.cuda_graphs == "off",
        "they need a GPU": not given.on_gpu,
        "ZeRO-3 gathers the weights anew in each block": given.stage == 3,
        "--segment_len makes steps of changing length": settings.segment_len,
        "--kernel reference is too many launches to record": (
            settings.kernel == "reference" and given.spec.family != GPT
        ),
        "transformers' dropout would draw other masks": (
            settings.dropout and given.spec.family == GPT
        ),
        "--lora_dropout would draw other masks": settings.lora_dropout,
        "the examples differ in length, and --cuda_graphs on would pad each to --ctx_len": (
            given.ragged and settings.cuda_graphs == "auto"
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def start_graphs(engine: Engine, settings: Settings, ragged: bool = False, beside: int = 0) -> str:
    """Switch them on in all processes or in none, and say which in a line.

    `beside` is the bytes that the run needs outside the graphs' pool, the weights included.
    """
    on_gpu, spec = engine.device.type == "cuda", engine.trainee.objective.model.spec
    reason = obstacle(settings, Circumstances(on_gpu, engine.stage, spec, ragged))
    if not reason:
        reason = _try_capture(engine, settings, spare=beside - torch.cuda.memory_allocated())
        if engine.total(reason is not None)[0]:
            reason, engine.trainee.captured = reason or "another process could not use them", None
        engine.trainee.forget_last_forward()
        graphs.release_memory()
    if not reason:
        return "CUDA graphs: on; a replay gave the gradients of an ordinary step"
    refuse_if_required(settings, reason)
    return f"CUDA graphs: off; {reason}"


def refuse_if_required(settings: Settings, why_not: str | None) -> None:
    if why_not and settings.cuda_graphs == "on":
        raise UserError(f"--cuda_graphs on is not possible: {why_not}. Use --cuda_graphs auto.")


def _try_capture(engine: Engine, settings: Settings, spare: int) -> str | None:
    trainee = engine.trainee
    example, other = (_random_batch(trainee, settings, engine.device, seed) for seed in (1, 2))
    try:
        with _without_zero_weights(trainee), hardware.allocator_capped(engine.device, left_free=0):
            expected = _eager_samples(trainee, other)
            graphs.release_memory()
            captured = CapturedBatch(trainee, trainee.run, example, CudaRecorder(engine.device))
            if not _agree(expected, _replayed_samples(captured, other)):
                return "a replay gave other gradients than an ordinary step. Please report it"
        graphs.release_memory()
        if (free := torch.cuda.mem_get_info()[0]) < spare:
            return f"they would need {console.size(spare - free)} more memory"
    except Exception as error:  # a model may do anything that cannot be recorded
        if hardware.is_out_of_memory(error):
            return "they need more memory than is free"
        return f"this model could not be recorded ({first_line(error, 120)})"
    trainee.captured = captured
    return None


@contextmanager
def _without_zero_weights(trainee: Trainee) -> Iterator[None]:
    """New models and new LoRAs have matrices of zeros, behind which every gradient is zero too."""
    weights = trainee.weights_as_read()
    are_live = torch.stack([weight.any() for weight in weights]).tolist()
    zeros = [weight for weight, is_live in zip(weights, are_live, strict=True) if not is_live]
    generator = torch.Generator(weights[0].device).manual_seed(0)
    try:
        for weight in zeros:
            weight.normal_(0, _NOISE, generator=generator)
        yield
    finally:
        for weight in zeros:
            weight.zero_()


def _random_batch(trainee: Trainee, settings: Settings, device: torch.device, seed: int) -> Batch:
    shape = 2, settings.batch_size, settings.ctx_len
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        tokens, targets = torch.randint(trainee.objective.model.spec.vocab_size, shape).to(device)
        seeds = trainee.draw_seeds()
    scale = torch.tensor(64 * seed / tokens.numel(), device=device)  # in fp16's range
    return Batch(tokens, targets, scale, None if seeds is None else seeds.to(device))


Samples = dict[nn.Parameter | None, Tensor]  # of each gradient; under None, the loss


def _eager_samples(trainee: Trainee, batch: Batch) -> Samples:
    samples: Samples = {}
    with graphs.unhooked(trainee, lambda owner, found: samples.update({owner: _sample(found)})):
        loss, _ = trainee.run(batch)
        loss.backward(batch.scale)
    return samples | {None: _sample(loss)}


def _replayed_samples(captured: CapturedBatch, batch: Batch) -> Samples:
    loss, gradients = captured.replay_unheard(batch)
    return {owner: _sample(found) for owner, found in gradients.items()} | {None: _sample(loss)}


def _sample(tensor: Tensor) -> Tensor:
    stride = tensor.numel() // _COMPARED | 1  # odd, so as not to stay in one column
    return tensor.detach().flatten()[::stride].double().nan_to_num(0, 0, 0).cpu()


def _agree(expected: Samples, found: Samples) -> bool:
    return expected.keys() == found.keys() and all(
        (found[owner] - sample).norm() <= _TOLERANCE * sample.norm()
        for owner, sample in expected.items()
    )
