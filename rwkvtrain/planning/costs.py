"""Memory and time of one training step, on paper. docs/planning.md explains the terms."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import torch

from rwkvtrain.config.settings import Settings
from rwkvtrain.engine import muon
from rwkvtrain.engine.capture import Circumstances, obstacle
from rwkvtrain.engine.zero_config import EngineConfig, automatic_accumulation, automatic_bucket
from rwkvtrain.engine.zero_json import ACCUMULATION_BYTES
from rwkvtrain.models import nf4
from rwkvtrain.models.loss import slice_size
from rwkvtrain.planning.cards import Card
from rwkvtrain.planning.workload import Workload


@dataclass(frozen=True)
class Conditions:
    """What data sheets do not tell."""

    share_of_flops: float
    share_of_bandwidth: float
    launch_seconds: float
    slowest_link: float
    hidden_exchange: float  # the share of the gradients that can travel during backward


GOOD = Conditions(
    share_of_flops=0.65,
    share_of_bandwidth=0.8,
    launch_seconds=22e-6,
    slowest_link=math.inf,
    hidden_exchange=0.8,
)
POOR = Conditions(
    share_of_flops=0.35,
    share_of_bandwidth=0.5,
    launch_seconds=55e-6,
    slowest_link=6e9,
    hidden_exchange=0.0,
)
_HOST_LINK, _HOST_UPDATES = 10e9, 1e9  # under offload: bytes and parameters per second
# A GPU runs a head's tokens one after the other; those of size 64 in tiles.
_RECURRENCE_STEP_SECONDS, _TILED_STEP_SECONDS = 3.7e-6, 0.3e-6
_LAUNCHES_OF_ZERO = 300  # for each step, outside any graph
_TRAFFIC_PER_KEPT_BYTE = 6
_REPLAYED_LAUNCH_SECONDS = 2e-6


@dataclass(frozen=True)
class Setup:
    card: Card
    processes: int
    stage: int
    offload: bool
    grad_accum_dtype: str | None = None  # if the DeepSpeed JSON names one

    @classmethod
    def of(cls, card: Card, processes: int, config: EngineConfig) -> "Setup":
        return cls(
            card,
            processes,
            stage=config.stage,
            offload=config.offload,
            grad_accum_dtype=config.grad_accum_dtype,
        )

    @property
    def usable_memory(self) -> float:
        """With a margin for the estimate's error, and on a CPU for other programs."""
        return self.card.memory * (0.92 if self.card.capability else 0.8)

    @property
    def reachable_memory(self) -> float:
        """A driver keeps a little of each card for itself."""
        return self.card.memory * 0.98 if self.card.capability else self.usable_memory


@dataclass(frozen=True)
class StepTime:
    busy: float
    waiting: float  # for launches and for other processes

    @property
    def total(self) -> float:
        return self.busy + self.waiting


@dataclass(frozen=True)
class Costs:
    settings: Settings
    work: Workload
    setup: Setup
    ragged: bool = False  # whether batches differ much in length

    def changed(self, **choices: object) -> "Costs":
        return replace(self, settings=self.settings.with_choices(**choices))

    @property
    def _element(self) -> int:
        return 4 if self.settings.precision == "fp32" else 2

    @property
    def fits(self) -> bool:
        return sum(self.memory().values()) <= self.setup.usable_memory

    @property
    def overflows(self) -> bool:
        """Between `fits` and this, a batch is not chosen for the user, nor warned of."""
        return sum(self.memory().values()) > self.setup.reachable_memory

    def largest_batch(self, limit: int) -> int:
        """0 if even one window does not fit."""
        largest = next((n for n in range(limit, 0, -1) if self.changed(batch_size=n).fits), 0)
        if not largest and self.with_graphs and self.settings.cuda_graphs == "auto":
            return self.changed(cuda_graphs="off").largest_batch(limit)
        return largest

    def memory(self) -> dict[str, int]:
        """Bytes on each device, by part."""
        parts = self._model_memory() | {"activations": self._activations(), "loss": self._loss()}
        if self.with_graphs:
            parts["graphs"] = self._gradient_buffers + self._scratch_beside_graphs()
        parts["runtime"] = self.setup.card.overhead
        return {name: round(size) for name, size in parts.items()}

    @property
    def with_graphs(self) -> bool:
        on_gpu = self.setup.card.capability is not None
        given = Circumstances(on_gpu, self.setup.stage, self.work.spec, self.ragged)
        return obstacle(self.settings, given) is None

    def beside_graphs(self) -> int:
        """Those of `memory`'s bytes that lie outside the graphs' own pool."""
        return round(sum(self._model_memory().values()) + self._scratch_beside_graphs())

    @property
    def _gradient_buffers(self) -> int:
        return self.work.trained * (self._element if self.setup.stage else 4)

    def _scratch_beside_graphs(self) -> float:
        """Without graphs, updates and validations work in what backward has freed."""
        scoring = max(self._tokens_at_once * self.kept_per_token_and_block(), self._loss())
        if not self.setup.stage or self._optimizer_on_host:
            return scoring
        # ZeRO joins its share of the gradient and widens it. One such copy may be counted already.
        copies = 2 if self._has_fp32_gradients else 1
        return max(scoring, 4 * copies * self.work.trained / self.setup.processes)

    def _model_memory(self) -> dict[str, float]:
        work, setup, element = self.work, self.setup, self._element
        # One layer at a time is unpacked for its product.
        quantized = nf4.BYTES_PER_WEIGHT * work.quantized + element * work.largest_quantized
        if not setup.stage:  # autocast keeps a 16-bit copy beside each fp32 weight
            masters = 4 * work.trained if element < 4 else 0
            return {
                "weights": (work.parameters - work.quantized) * element + quantized + masters,
                "gradients": 4 * work.trained,
                "optimizer": self.moment_bytes + self._muon_scratch(),
            }
        held: float = work.parameters - work.quantized
        bucket = automatic_bucket(work.parameters, work.largest_tensor)
        if setup.stage == 3:
            # Gathered weights exist as they arrive and in their own shapes, and the allocator
            # keeps both for each of two streams.
            held = held / setup.processes + 4 * min(held, bucket + work.largest_tensor)
        share = work.trained / setup.processes
        gradients = self._zero_gradients(share, buckets=2 * min(work.trained, bucket))
        # Masters, moments, and the gradient's fp32 copy during the update.
        optimizer = (
            4 if self._has_fp32_gradients else 8
        ) * share + self.moment_bytes / setup.processes
        return {
            "weights": held * element + quantized,
            "gradients": gradients,
            "optimizer": (0 if self._optimizer_on_host else optimizer) + self._muon_scratch(),
        }

    @property
    def _has_fp32_gradients(self) -> bool:
        """ZeRO-1 and 2 need no copy for the update if they have widened them to add them up."""
        return self.setup.stage < 3 and self._accumulated_element > self._element

    @property
    def _muon_matrices(self) -> tuple[torch.Size, ...]:
        return self.work.block_matrices if self.settings.optimizer == "muon" else ()

    @property
    def moment_bytes(self) -> int:
        """AdamW keeps two numbers for a weight, and Muon one."""
        return 8 * self.work.trained - 4 * sum(shape.numel() for shape in self._muon_matrices)

    def _muon_scratch(self) -> float:
        """Beyond what backward has just freed: a stack of matrices, about six times over."""
        counts = Counter(self._muon_matrices)
        stacks = (muon.stack_size(shape, count) * shape.numel() for shape, count in counts.items())
        freed = 0 if self.with_graphs else self._activations()
        return max(0, 6 * 4 * max(stacks, default=0) - freed)

    def _zero_gradients(self, share: float, buckets: int) -> float:
        """Bytes for this process's `share` of the gradient, and `buckets` numbers in transit."""
        stage, element, accumulated = self.setup.stage, self._element, self._accumulated_element
        if stage == 1:  # it adds up the whole gradient, and exchanges that once
            widened_share = share if accumulated > element else 0
            return (self.work.trained + buckets + widened_share) * accumulated
        if stage == 3 and self._optimizer_on_host:  # the sum is on the host too
            return (share + buckets) * element
        return share * accumulated + buckets * element

    @property
    def _optimizer_on_host(self) -> bool:
        return self.setup.offload and self.setup.card.capability is not None

    @property
    def _accumulated_element(self) -> int:
        setup = self.setup
        dtype = setup.grad_accum_dtype or automatic_accumulation(
            self.settings, setup.processes, setup.stage, setup.offload
        )
        return ACCUMULATION_BYTES[dtype]

    def kept_per_token_and_block(self) -> float:
        work, settings = self.work, self.settings
        kept = 4 * work.kept_wide + self._element * work.kept_narrow
        if settings.lora_dropout:  # the mask, and the input once more
            kept += (self._element + (1 if self.setup.card.capability else 4)) * work.lora_inputs
        if not work.fused_attention or (settings.dropout and not self.setup.card.capability):
            kept += 4 * (3 if settings.dropout else 1) * work.attention_heads * settings.ctx_len
        return kept

    @property
    def _tokens_at_once(self) -> int:
        settings = self.settings
        return settings.batch_size * min(settings.ctx_len, settings.segment_len or settings.ctx_len)

    @property
    def _stream_element(self) -> int:
        """Our own models keep the residual stream in fp32. A transformer's is as its embedding."""
        is_narrow = self.work.attention_heads and (self.setup.stage or self.work.is_adapted)
        return self._element if is_narrow else 4

    def _activations(self) -> float:
        spec, block, settings = self.work.spec, self.kept_per_token_and_block(), self.settings
        kept = block * spec.n_layer
        if settings.grad_cp:  # each block's input, and all of the one that is being recomputed
            kept = self._stream_element * spec.n_embd * spec.n_layer + block
        segments = settings.batch_size * settings.ctx_len / self._tokens_at_once
        states = 4 * spec.n_layer * spec.n_embd * (5 + spec.head_size) * settings.batch_size
        # Backward needs about another block's worth to work in.
        return self._tokens_at_once * (kept + block) + segments * states

    def _loss(self) -> float:
        spec, tokens = self.work.spec, self._tokens_at_once
        if not self.work.plain_head:
            return 14 * tokens * spec.vocab_size
        rows = min(tokens, slice_size(tokens, spec.vocab_size))
        trains_head = self.work.trained == self.work.parameters or self.work.spliced
        head_gradient = 4 * spec.n_embd if trains_head else 0
        copies = self._element * self.work.spliced
        return spec.vocab_size * (self._element * rows + head_gradient) + copies

    def step_time(self, conditions: Conditions, window: float) -> StepTime:
        """For windows of `window` tokens, padding included."""
        settings, card = self.settings, self.setup.card
        device, host = self._batch_time(conditions, window)
        if not card.capability:  # a CPU launches its own work
            device, host = device + host, 0.0
        update = 32 * self.work.trained / (card.bandwidth * conditions.share_of_bandwidth)
        if self._optimizer_on_host:
            update = self.work.trained * (2 * self._element / _HOST_LINK + 1 / _HOST_UPDATES)
        peak = (card.tensor_flops if self._element == 2 else 0) or card.flops
        update += sum(map(muon.flops, self._muon_matrices)) / (peak * conditions.share_of_flops)
        update /= self.setup.processes if self.setup.stage else 1
        waiting = settings.grad_accum * max(0.0, host - device)
        if self.setup.stage and card.capability:
            waiting += _LAUNCHES_OF_ZERO * conditions.launch_seconds
        waiting += self._exchange_time(conditions, max(device, host))
        return StepTime(settings.grad_accum * device + update, waiting)

    def _batch_time(self, conditions: Conditions, window: float) -> tuple[float, float]:
        """Seconds on the device, and on the host that feeds it."""
        settings, work, card, spec = self.settings, self.work, self.setup.card, self.work.spec
        segments = math.ceil(window / (settings.segment_len or window))
        repeats = [settings.grad_cp, segments > 1].count(True)  # each runs forward once more
        again = 1 + repeats / 3
        flops = (4 + 2 * repeats) * work.multiplied + 2 * work.multiplied_and_trained
        if work.attention_heads:
            flops += round(again * 7 * spec.n_layer * spec.n_embd * window)
        peak = (card.tensor_flops if self._element == 2 else 0) or card.flops
        per_token = flops / peak + again * work.recurrence_flops / card.flops
        per_token /= conditions.share_of_flops
        touched = again * spec.n_layer * self.kept_per_token_and_block()
        traffic = _TRAFFIC_PER_KEPT_BYTE * (touched + self._element * spec.vocab_size)
        per_token += traffic / (card.bandwidth * conditions.share_of_bandwidth)
        device = settings.batch_size * window * per_token
        # Each product unpacks its layer, and reads it back.
        unpacked = (2 + repeats) * segments * work.quantized * (1 + 2 * self._element)
        device += unpacked / (card.bandwidth * conditions.share_of_bandwidth)
        if spec.head_size and card.capability:
            step = _TILED_STEP_SECONDS if spec.head_size == 64 else _RECURRENCE_STEP_SECONDS
            device += again * spec.n_layer * window * step
        launches = again * segments * work.launches
        if self.with_graphs:
            return device + launches * _REPLAYED_LAUNCH_SECONDS, 0.0
        return device, launches * conditions.launch_seconds

    def _exchange_time(self, conditions: Conditions, batch_seconds: float) -> float:
        """What backward does not hide. In a ring, each process sends nearly all of the bytes."""
        setup, work, turns = self.setup, self.work, self.settings.grad_accum
        link = min(setup.card.link, conditions.slowest_link)
        per_number = (self._element if setup.stage else 4) * (1 - 1 / setup.processes) / link
        gradients = 2 * work.trained * per_number
        gradients -= conditions.hidden_exchange * min(gradients, batch_seconds)
        if setup.stage == 3:  # gathered for every forward and backward
            weights = 2 * turns * work.parameters
        else:  # under ZeRO, gathered once after the update
            weights = work.trained if setup.stage else 0
        return gradients * (turns if setup.stage > 1 else 1) + weights * per_number
