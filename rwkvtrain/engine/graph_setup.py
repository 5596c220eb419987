"""Decide whether a run uses CUDA graphs, and check their replays against eager steps first."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from rwkvtrain.base import console, hardware
from rwkvtrain.base.errors import UserError, first_line
from rwkvtrain.config.sections import EngineConfig
from rwkvtrain.data.packing import PackedShape
from rwkvtrain.engine import graphs
from rwkvtrain.engine.base import Engine
from rwkvtrain.engine.graph_pool import GraphPool
from rwkvtrain.engine.graphs import CapturedGraphs
from rwkvtrain.engine.train_module import TrainModule
from rwkvtrain.models.families import family_of
from rwkvtrain.models.spec import ModelSpec
from rwkvtrain.objectives.batch import Batch

_NOISE_STD = 0.02  # in place of weights of zero, during the check
_CHECK_SEED = 2
_GRAD_SAMPLE_SIZE = 4096  # numbers of each gradient that are compared, evenly spread
_TOLERANCE = 1e-2  # above the noise of atomic adds in 16 bits; far below another batch or mask

# A few numbers of each parameter's gradient; and under None, the loss.
GradSamples = dict[nn.Parameter | None, Tensor]


def why_graphs_unsupported(
    settings: EngineConfig,
    spec: ModelSpec,
    on_gpu: bool,
    zero_stage: int,
    is_padded: bool = False,
) -> str | None:
    our_ops = family_of(spec).ops
    reasons = {
        "--cuda_graphs is off": settings.cuda_graphs == "off",
        "they need a GPU": not on_gpu,
        "ZeRO-3 gathers the weights anew in each block": zero_stage == 3,
        "--segment_len makes steps of changing length": settings.segment_len,
        "--kernel reference is too many launches to capture": (
            settings.kernel == "reference" and our_ops
        ),
        "with --grad_cp, transformers' dropout would draw other masks in backward": (
            settings.dropout and settings.grad_cp and "dropout" not in our_ops
        ),
        "the examples are not packed, and --cuda_graphs on would pad all to one length": (
            is_padded and settings.cuda_graphs == "auto"
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def start_graphs(
    engine: Engine,
    settings: EngineConfig,
    packed_shapes: Sequence[PackedShape] = (),
    is_padded: bool = False,
    outside_bytes: int = 0,
    may_refuse: bool = True,
    usual_tokens: np.ndarray | None = None,
) -> str:
    """Switch them on in all processes or in none, and return a line that says which.

    `outside_bytes` is what the run needs outside the graphs' pool, the weights included.
    """
    module, on_gpu = engine.train_module, engine.device.type == "cuda"
    spec = module.objective.model.spec
    reason = why_graphs_unsupported(settings, spec, on_gpu, engine.zero_stage, is_padded)
    if not reason:
        reserve_bytes = outside_bytes - torch.cuda.memory_allocated()
        reason = _try_capture(engine, settings, packed_shapes, reserve_bytes, usual_tokens)
        if engine.all_reduce_sum(reason is not None)[0]:
            reason, module.captured = reason or "another process could not use them", {}
        module.release_autograd_graph()
        graphs.release_memory()
    if not reason:
        engine.adapt_to_graphs()
        return "CUDA graphs: on; a replay gave the gradients of an eager step"
    if may_refuse:
        refuse_if_required(settings, reason)
    return f"CUDA graphs: off; {reason}"


def refuse_if_required(settings: EngineConfig, why_not: str | None) -> None:
    if why_not and settings.cuda_graphs == "on":
        raise UserError(f"--cuda_graphs on is not possible: {why_not}. Use --cuda_graphs auto.")


def _try_capture(
    engine: Engine,
    settings: EngineConfig,
    packed_shapes: Sequence[PackedShape],
    reserve_bytes: int,
    usual_tokens: np.ndarray | None,
) -> str | None:
    """Why it failed, if it did. `reserve_bytes` have to stay free beside the graphs."""
    module, device = engine.train_module, engine.device
    engine.set_training(True)
    largest_first: list[PackedShape | None] = [*reversed(packed_shapes)] or [None]
    static_batches = [_static_batch(module, settings, device, 1, shape) for shape in largest_first]
    # Every shape is checked. Its eager step loads its kernels, which an old driver cannot do during
    # a capture, and its replay takes whatever memory the driver keeps for it.
    check_batches = [_static_batch(module, settings, device, 2, shape) for shape in largest_first]
    try:
        with _without_zero_weights(module), hardware.allocator_capped(device, left_free=0):
            expected = [_eager_samples(module, batch) for batch in check_batches]
            if usual_tokens is not None and not _have_finite_losses(expected):
                # Random tokens may overflow layers that the run's own leave in fp16.
                check_batches = [_filled_with(usual_tokens, batch) for batch in check_batches]
                expected = [_eager_samples(module, batch) for batch in check_batches]
            if not _have_finite_losses(expected):
                return "the batch that would check them has no finite loss"
            graphs.release_memory()
            # torch.compile would build for each new shape, which a capture does not allow.
            captured_graphs = graphs.capture(
                module, static_batches, GraphPool(device), warm_up_all=settings.compile
            )
            captured = dict(zip(largest_first, captured_graphs, strict=True))
            found = [
                _replayed_samples(captured[batch.packed_shape], batch) for batch in check_batches
            ]
            if not all(map(_agree, expected, found)):
                return "a replay gave other gradients than an eager step. Please report it"
        graphs.release_memory()
        if (free := torch.cuda.mem_get_info()[0]) < reserve_bytes:
            return f"they would need {console.size(reserve_bytes - free)} more memory"
    except Exception as error:  # a model may do anything that cannot be captured
        if hardware.is_out_of_memory(error):
            return "they need more memory than is free"
        return f"this model could not be captured ({first_line(error, 120)})"
    module.captured = captured
    return None


@contextmanager
def _without_zero_weights(module: TrainModule) -> Iterator[None]:
    """Fill zero weights, such as LoRA's B, with noise. Gradients of zero would match trivially."""
    weights = module.forward_weights()
    are_nonzero = torch.stack([weight.any() for weight in weights]).tolist()
    zeros = [weight for weight, nonzero in zip(weights, are_nonzero, strict=True) if not nonzero]
    generator = torch.Generator(weights[0].device).manual_seed(0)
    try:
        for weight in zeros:
            weight.normal_(0, _NOISE_STD, generator=generator)
        yield
    finally:
        for weight in zeros:
            weight.zero_()


def _static_batch(
    module: TrainModule,
    settings: EngineConfig,
    device: torch.device,
    seed: int,
    shape: PackedShape | None = None,
) -> Batch:
    """A random batch. Each field depends on the seed, so one baked into a graph is caught."""
    if shape:
        batch = module.objective.dummy_packed_batch(shape, seed)
    else:
        batch = module.objective.dummy_batch(settings.batch_size, settings.ctx_len, seed)
    expected_grad_output = torch.tensor(64 * seed / batch.input_ids.numel())  # in fp16's range
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return module.with_dropout_seeds(
            batch._replace(expected_grad_output=expected_grad_output)
        ).to(device)


def _filled_with(tokens: np.ndarray, batch: Batch) -> Batch:
    """Each sequence starts as the example does, so its tokens have their real context."""
    example = torch.from_numpy(tokens.astype(np.int64)).to(batch.input_ids.device)
    positions = batch.position_ids
    if positions is None:
        positions = torch.arange(batch.length, device=example.device).expand_as(batch.input_ids)
    return batch._replace(input_ids=example[positions % len(example)])


def _have_finite_losses(each: list[GradSamples]) -> bool:
    return all(samples[None].isfinite().all() for samples in each)


def _eager_samples(module: TrainModule, batch: Batch) -> GradSamples:
    samples: GradSamples = {}
    with (
        graphs.without_hooks(
            module, lambda owner, grad: samples.update({owner: _grad_sample(grad)})
        ),
        _same_dropout(batch.input_ids.device),
    ):
        loss = module(batch).loss_sum
        loss.backward(batch.expected_grad_output)
    return samples | {None: _as_sample(loss)}


def _replayed_samples(captured: CapturedGraphs, batch: Batch) -> GradSamples:
    with _same_dropout(batch.input_ids.device):
        loss, grads = captured.replay_without_hooks(batch)
    return {owner: _grad_sample(grad) for owner, grad in grads.items()} | {None: _as_sample(loss)}


@contextmanager
def _same_dropout(device: torch.device) -> Iterator[None]:
    """transformers' dropout draws from torch's generator, whose state a replay reads anew."""
    with torch.random.fork_rng(devices=[device]):
        torch.cuda.manual_seed(_CHECK_SEED)
        yield


def _as_sample(loss: Tensor) -> Tensor:
    return loss.detach().flatten().double().cpu()


def _grad_sample(tensor: Tensor) -> Tensor:
    stride = tensor.numel() // _GRAD_SAMPLE_SIZE | 1  # odd, so as not to stay in one column
    return tensor.detach().flatten()[::stride].double().nan_to_num(0, 0, 0).cpu()


def _agree(expected: GradSamples, found: GradSamples) -> bool:
    return expected.keys() == found.keys() and all(
        (found[owner] - sample).norm() <= _TOLERANCE * sample.norm()
        for owner, sample in expected.items()
    )
