"""The memory of one training step, on paper. docs/planning.md explains the terms."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch

from rwkvtrain.config.flag_table import AUTO_BATCH
from rwkvtrain.config.sections import PlanConfig
from rwkvtrain.data.packing import MAX_SHAPES, LengthStats
from rwkvtrain.engine import muon
from rwkvtrain.engine.zero_config import automatic_bucket, default_grad_accum_dtype
from rwkvtrain.engine.zero_json import ACCUMULATION_BYTES
from rwkvtrain.models.adapters import nf4
from rwkvtrain.objectives.loss import chunk_size
from rwkvtrain.planning import teaching
from rwkvtrain.planning.batch_layout import BatchLayout
from rwkvtrain.planning.cluster import Cluster
from rwkvtrain.planning.model_stats import ModelStats
from rwkvtrain.planning.rollouts import Decoding

_STEPS_BETWEEN_SAVED_STATES = 8
_OLD_DRIVER_BYTES_PER_LAUNCH = 64 << 10  # in a graph, by torch's page on CUDA graph trees
_SPARE_FOR_GRAPHS = 0.4  # the rest of the spare memory is left for this estimate's error
_MIN_SHAPES = 3  # with fewer, padding would cost more than graphs save


@dataclass(frozen=True)
class Costs:
    settings: PlanConfig
    model_stats: ModelStats
    cluster: Cluster
    length_stats: LengthStats | None = None  # if the examples differ in length

    def with_settings(self, **choices: Any) -> "Costs":
        """What they would be with other settings."""
        settled = self.settings.settled | set(choices)
        return replace(self, settings=replace(self.settings, **choices, settled=settled))

    @property
    def itemsize(self) -> int:
        return 4 if self.settings.precision == "fp32" else 2

    @property
    def layout(self) -> BatchLayout:
        """With fewer packed shapes where an old driver's graphs would not fit otherwise."""
        per_shape = self._driver_bytes_per_shape
        if not per_shape or self.settings.batch_size == AUTO_BATCH:
            return self.any_layout
        # Not by the memory that is free just now, so that a resume finds the same shapes.
        spare = self.cluster.card.capacity - sum(self._memory_without_driver().values())
        affordable = int(_SPARE_FOR_GRAPHS * spare / per_shape) - 1
        return replace(self.any_layout, max_shapes=min(MAX_SHAPES, max(_MIN_SHAPES, affordable)))

    @property
    def any_layout(self) -> BatchLayout:
        """For all that does not depend on the number of shapes."""
        return BatchLayout(
            self.settings, self.model_stats, self.cluster, self.length_stats, MAX_SHAPES
        )

    @property
    def _driver_bytes_per_shape(self) -> float:
        if not (self.cluster.card.has_costly_graphs and self.any_layout.uses_graphs):
            return 0
        recompute_factor = 4 / 3 if self.settings.grad_cp else 1
        launches = recompute_factor * self.model_stats.launches
        if teacher := self.model_stats.teacher:
            launches += teacher.launches / 3  # forward's share
        return _OLD_DRIVER_BYTES_PER_LAUNCH * launches

    @property
    def fits(self) -> bool:
        return sum(self.memory().values()) <= self.cluster.usable_memory

    @property
    def exceeds_memory(self) -> bool:
        """Between `fits` and this, a batch is not chosen for the user, nor warned of."""
        return sum(self.memory().values()) > self.cluster.reachable_memory

    def largest_batch(self, limit: int) -> int:
        """0 if even one example does not fit."""
        sizes = range(limit, 0, -1)
        largest = next((n for n in sizes if self.with_settings(batch_size=n)._batch_fits), 0)
        if not largest and self.any_layout.uses_graphs and self.settings.cuda_graphs == "auto":
            return self.with_settings(cuda_graphs="off").largest_batch(limit)
        return largest

    @property
    def _batch_fits(self) -> bool:
        need = sum(self.usual_memory().values()) + self.bytes_kept_for_long_chats
        return need <= self.cluster.usable_memory

    @property
    def bytes_kept_for_long_chats(self) -> int:
        """Beside a batch. They run at other times, and graphs give way to them unless required."""
        return self._long_chat_surplus() if self.settings.cuda_graphs == "on" else 0

    def alone(self, length: int) -> "Costs":
        """Of one chat or pair of that length, in an eager batch of its own."""
        one = LengthStats.of_one(length, self.settings.sequences_per_example)
        return replace(self.with_settings(batch_size=1, cuda_graphs="off"), length_stats=one)

    @property
    def scoring_fits(self) -> bool:
        need = sum(self._held_memory().values()) + self._scoring() + self.cluster.card.overhead
        return need <= self.cluster.usable_memory

    def memory(self) -> dict[str, int]:
        """Bytes on each device, by part."""
        parts = self.usual_memory()
        if not (surplus := self._long_chat_surplus()):
            return parts
        parts["long_chat"] = surplus
        may_drop_graphs = "graphs" in parts and self.settings.cuda_graphs == "auto"
        if may_drop_graphs and sum(parts.values()) > self.cluster.reachable_memory:
            return self.with_settings(cuda_graphs="off").memory()
        return parts

    def _long_chat_surplus(self) -> int:
        """What the longest chat takes beyond the usual batches. Graphs lend it none of theirs."""
        if not (need := self._long_chat_bytes()):
            return 0
        if self.any_layout.uses_graphs:
            return round(max(0, need - self._scratch_outside_graphs()))
        return round(max(0, need - self._activations() - self._loss()))

    def _long_chat_bytes(self) -> float:
        if not (stats := self.length_stats):
            return 0
        need = 0.0
        if stats.longest_alone:
            trained = self.alone(stats.longest_alone)
            need = trained._activations() + trained._loss()
        if stats.longest_held_out > self._usual_held_out:
            need = max(need, self.alone(stats.longest_held_out)._scoring())
        return need

    def usual_memory(self) -> dict[str, int]:
        """Without the long chats."""
        parts = self._memory_without_driver()
        if per_shape := self._driver_bytes_per_shape:
            packer = self.layout.packer
            parts["graphs"] += round(per_shape * (len(packer.shapes) if packer else 1))
        return parts

    def _memory_without_driver(self) -> dict[str, int]:
        parts = self._held_memory() | {"activations": self._activations(), "loss": self._loss()}
        if self.any_layout.uses_graphs:
            parts["graphs"] = self._gradient_buffers + self._scratch_outside_graphs()
        parts["runtime"] = self.cluster.card.overhead
        return {name: round(size) for name, size in parts.items()}

    def bytes_outside_graphs(self) -> int:
        """Those of `memory`'s bytes that lie outside the graphs' own pool."""
        scratch = max(self._scratch_outside_graphs(), self._long_chat_bytes())
        return round(sum(self._held_memory().values()) + scratch)

    @property
    def decoding(self) -> Decoding | None:
        """If the run trains on its model's own answers."""
        if not self.settings.samples_answers:
            return None
        layout = self.any_layout
        rollouts = math.ceil(layout.examples_per_step / self.cluster.processes)
        return Decoding.of(
            self.settings, self.model_stats, layout.max_length, rollouts, self.itemsize
        )

    def _held_memory(self) -> dict[str, float]:
        """What stays from one step to the next."""
        parts = self._model_memory()
        if teacher := self.model_stats.teacher:
            parts["teacher"] = teaching.weight_bytes(teacher, self.itemsize)
        if decoding := self.decoding:
            parts["rollouts"] = decoding.size
        if self.settings.rewards.kl_weight:
            parts["weights"] += self.itemsize * self.model_stats.trainable_numel
        return parts

    @property
    def _gradient_buffers(self) -> int:
        return self.model_stats.trainable_numel * (self.itemsize if self.cluster.zero_stage else 4)

    def _scoring(self) -> float:
        one_block = self._most_tokens * self.activation_bytes_per_token_and_block()
        return max(one_block, self._teacher_forward(self._most_tokens), self._loss())

    def _teacher_forward(self, tokens: int) -> float:
        teacher = self.model_stats.teacher
        return teaching.forward_bytes(teacher, self.itemsize, tokens) if teacher else 0

    def _scratch_outside_graphs(self) -> float:
        """Without graphs, updates and validations work in what backward has freed."""
        scoring = self._scoring()
        # ZeRO-2's update needs only its shard of the gradient in fp32, which counts as held.
        if self.cluster.zero_stage in (0, 2) or self.optimizer_on_host:
            return scoring
        # ZeRO concatenates its shard of the gradient and casts it to fp32. One such copy may be
        # counted already.
        copies = 2 if self._has_fp32_gradients else 1
        return max(scoring, 4 * copies * self.model_stats.trainable_numel / self.cluster.processes)

    def _model_memory(self) -> dict[str, float]:
        model_stats, cluster, itemsize = self.model_stats, self.cluster, self.itemsize
        # One layer at a time is unpacked for its product.
        quantized = (
            nf4.BYTES_PER_WEIGHT * model_stats.quantized + itemsize * model_stats.largest_quantized
        )
        if not cluster.zero_stage:  # autocast keeps a 16-bit copy beside each fp32 weight
            masters = 4 * model_stats.trainable_numel if itemsize < 4 else 0
            return {
                "weights": (model_stats.parameters - model_stats.quantized) * itemsize
                + quantized
                + masters,
                "gradients": 4 * model_stats.trainable_numel,
                "optimizer": self.moment_bytes + self._muon_scratch(),
            }
        held: float = model_stats.parameters - model_stats.quantized
        bucket = automatic_bucket(model_stats.parameters, model_stats.largest_tensor)
        if cluster.zero_stage == 3:
            # Gathered weights exist as they arrive and in their own shapes, and the allocator
            # keeps both for each of two streams.
            held = held / cluster.processes + 4 * min(held, bucket + model_stats.largest_tensor)
        shard = model_stats.trainable_numel / cluster.processes
        gradients = self._zero_gradients(
            shard, buckets=2 * min(model_stats.trainable_numel, bucket)
        )
        # Masters, moments, and the gradient's fp32 copy during the update.
        optimizer = (
            4 if self._has_fp32_gradients else 8
        ) * shard + self.moment_bytes / cluster.processes
        return {
            "weights": held * itemsize + quantized,
            "gradients": gradients,
            "optimizer": (0 if self.optimizer_on_host else optimizer) + self._muon_scratch(),
        }

    @property
    def _has_fp32_gradients(self) -> bool:
        """ZeRO-1 and 2 need no copy for the update if they accumulate in fp32."""
        return self.cluster.zero_stage < 3 and self._grad_accum_itemsize > self.itemsize

    @property
    def muon_matrices(self) -> tuple[torch.Size, ...]:
        return self.model_stats.block_matrices if self.settings.optimizer == "muon" else ()

    @property
    def moment_bytes(self) -> int:
        """AdamW keeps two numbers for a weight, and Muon one."""
        return 8 * self.model_stats.trainable_numel - 4 * sum(
            shape.numel() for shape in self.muon_matrices
        )

    def _muon_scratch(self) -> float:
        """Beyond what backward has just freed: a stack of matrices, about six times over."""
        counts = Counter(self.muon_matrices)
        stacks = (muon.stack_size(shape, count) * shape.numel() for shape, count in counts.items())
        freed = 0 if self.any_layout.uses_graphs else self._activations()
        return max(0, 6 * 4 * max(stacks, default=0) - freed)

    def _zero_gradients(self, shard: float, buckets: int) -> float:
        """Bytes for this process's `shard` of the gradient, and `buckets` numbers in transit."""
        zero_stage, itemsize, accumulated = (
            self.cluster.zero_stage,
            self.itemsize,
            self._grad_accum_itemsize,
        )
        if zero_stage == 1:  # it adds up the whole gradient, and exchanges that once
            fp32_shard = shard if accumulated > itemsize else 0
            return (self.model_stats.trainable_numel + buckets + fp32_shard) * accumulated
        if zero_stage == 3 and self.optimizer_on_host:  # the sum is on the host too
            return (shard + buckets) * itemsize
        return shard * accumulated + buckets * itemsize

    @property
    def optimizer_on_host(self) -> bool:
        return self.cluster.offload and self.cluster.has_gpus

    @property
    def _grad_accum_itemsize(self) -> int:
        cluster = self.cluster
        dtype = cluster.grad_accum_dtype or default_grad_accum_dtype(
            self.settings, cluster.processes, cluster.zero_stage, cluster.offload
        )
        return ACCUMULATION_BYTES[dtype]

    def activation_bytes_per_token_and_block(self) -> float:
        model_stats, settings = self.model_stats, self.settings
        saved = 4 * model_stats.fp32_activations + self.itemsize * model_stats.compute_activations
        if self.itemsize == 2:
            saved += 2 * model_stats.saved_lerps
        if model_stats.fusable_activations and settings.fuses_layers:
            saved -= self.itemsize * model_stats.fusable_activations
            saved -= (4 - self._residual_itemsize) * model_stats.fp32_activations
        if (
            settings.lora_dropout and self.cluster.zero_stage == 3
        ):  # peft's code keeps what it drops
            saved += self.itemsize * model_stats.lora_inputs
        if not model_stats.fused_attention or (settings.dropout and not self.cluster.has_gpus):
            saved += (
                4
                * (3 if settings.dropout else 1)
                * model_stats.attention_heads
                * self.any_layout.max_length
            )
        return saved

    @property
    def _tokens_at_once(self) -> int:
        settings = self.settings
        if self.length_stats and not self.any_layout.why_padded:
            return self.length_stats.token_budget(settings.batch_size, settings.group_by_length)
        sequences = settings.batch_size * settings.sequences_per_example
        return sequences * min(
            self.any_layout.max_length, settings.segment_len or self.any_layout.max_length
        )

    @property
    def _most_tokens(self) -> int:
        """A held-out example may be longer than a whole batch of training."""
        return max(self._tokens_at_once, self.settings.sequences_per_example * self._usual_held_out)

    @property
    def _usual_held_out(self) -> int:
        """A held-out chat beyond this length counts among the long ones."""
        if not (stats := self.length_stats):
            return 0
        return min(stats.longest_held_out, max(stats.max_length, self.settings.ctx_len))

    def _bytes_per_sequence_slot(self) -> float:
        """Some buffers give each sequence of a packed batch room for the longest."""
        spec = self.model_stats.spec
        if spec.spiking:  # two layers of neurons in each block save their membranes
            return 4 * spec.n_embd * 2 * spec.n_layer / _STEPS_BETWEEN_SAVED_STATES
        if self.model_stats.attention_heads:  # the workspace of attention's backward
            return 4 * spec.n_embd
        is_tiled = spec.head_size == 64 and (self.cluster.card.capability or (0, 0)) >= (7, 0)
        return 0 if is_tiled else 4 * spec.n_embd * spec.head_size / _STEPS_BETWEEN_SAVED_STATES

    def _spare_sequence_slots(self) -> int:
        if not self.length_stats or self.any_layout.why_padded or not self.cluster.has_gpus:
            return 0
        settings = self.settings
        examples = self.length_stats.usual_examples(
            settings.batch_size, self.any_layout.examples_per_step, settings.group_by_length
        )
        return max(
            0,
            examples * settings.sequences_per_example * self.any_layout.max_length
            - self._tokens_at_once,
        )

    @property
    def _residual_itemsize(self) -> int:
        """Our own models keep the residual stream in fp32. A transformer's is as its embedding."""
        in_16_bits = self.model_stats.attention_heads and (
            self.cluster.zero_stage or self.model_stats.is_adapted
        )
        return self.itemsize if in_16_bits else 4

    def _activations(self) -> float:
        spec, block, settings = (
            self.model_stats.spec,
            self.activation_bytes_per_token_and_block(),
            self.settings,
        )
        saved = block * spec.n_layer
        if settings.grad_cp:  # each block's input, and all of the one that is being recomputed
            saved = self._residual_itemsize * spec.n_embd * spec.n_layer + block
        segments = max(
            1, self.any_layout.max_length / (settings.segment_len or self.any_layout.max_length)
        )
        states = 4 * spec.n_layer * spec.n_embd * (5 + spec.head_size) * settings.batch_size
        # Backward needs about another block's worth to work in.
        by_sequence = self._spare_sequence_slots() * self._bytes_per_sequence_slot()
        by_sequence += self._states_for_short_rollouts()
        own = self._tokens_at_once * (saved + block) + segments * states + by_sequence
        return max(own, self._teacher_forward(self._tokens_at_once))

    def _states_for_short_rollouts(self) -> float:
        """Answers may end early, so a fixed shape has room for far more than --batch_size."""
        stats, layout, spec = self.length_stats, self.any_layout, self.model_stats.spec
        if not (stats and stats.are_upper_bounds and layout.uses_graphs) or layout.why_padded:
            return 0
        if self.model_stats.attention_heads or self.settings.grad_cp:
            return 0
        sequences = stats.usual_examples(self.settings.batch_size, layout.examples_per_step, False)
        kept = 3  # its first state, its last, and one for backward
        return 4 * spec.n_layer * spec.n_embd * spec.head_size * sequences * kept

    def _loss(self) -> float:
        if not (teacher := self.model_stats.teacher):
            return self._own_loss()
        # From whole logits, plain torch keeps about three times as many tensors for a divergence.
        own = self._own_loss() * (1 if self.model_stats.has_linear_lm_head else 3)
        return own + teaching.loss_bytes(teacher, self.itemsize, self._most_tokens)

    def _own_loss(self) -> float:
        spec, tokens = self.model_stats.spec, self._most_tokens
        if not self.model_stats.has_linear_lm_head:
            return 14 * tokens * spec.vocab_size
        chunk = min(tokens, chunk_size(tokens, spec.vocab_size))
        trains_head = (
            self.model_stats.trainable_numel == self.model_stats.parameters
            or self.model_stats.extended_embedding_numel
        )
        head_gradient = 4 * spec.n_embd if trains_head else 0
        copies = self.itemsize * self.model_stats.extended_embedding_numel
        return spec.vocab_size * (self.itemsize * chunk + head_gradient) + copies
