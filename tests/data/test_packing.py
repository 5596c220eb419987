"""Dealing examples to micro-batches, and the shapes that they are packed into."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rwkvtrain.data import packing
from rwkvtrain.data.examples import IGNORE
from rwkvtrain.data.packing import MAX_SHAPES, LengthStats, PackedShape, Packer, plan_packing
from rwkvtrain.data.sampler import Sampler
from rwkvtrain.objectives.batch import Batch


class ListedExamples:
    """Each example repeats its own index, and scores its later part."""

    def __init__(self, lengths, scored_fraction=0.7):
        self.lengths, self.max_length, self._fraction = lengths, max(lengths), scored_fraction
        self.tokens_per_example = np.mean(lengths)

    def __len__(self):
        return len(self.lengths)

    def example(self, index, pass_number=0):
        length = self.lengths[index]
        is_scored = np.arange(length) >= int(length * (1 - self._fraction))
        return np.full(length, index), np.where(is_scored, index, IGNORE)


def samplers(examples, batch_size, grad_accum, processes, grouped=False):
    step = batch_size * grad_accum * processes
    packer = plan_packing(LengthStats.of(examples, 0), batch_size, step, processes, grouped, True)
    return [
        Sampler(examples, 0, batch_size, grad_accum, rank, processes, step * grouped, packer)
        for rank in range(processes)
    ]


@given(
    lengths=st.lists(st.integers(1, 300), min_size=1, max_size=40),
    split=st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(1, 3)),
    grouped=st.booleans(),
    step=st.integers(0, 500),  # far beyond the sample
)
def test_a_step_keeps_its_rows_and_each_batch_fits_a_shape(lengths, split, grouped, step):
    examples = ListedExamples(lengths)
    ranks = samplers(examples, *split, grouped)
    packer, position = ranks[0].packer, step * ranks[0].global_batch
    by_rank = [sampler.batches(position) for sampler in ranks]
    assert len({len(batches) for batches in by_rank}) == 1
    drawn = [ranks[0].locate(position + n).example for n in range(ranks[0].global_batch)]
    dealt = [example[0][0] for batches in by_rank for batch in batches for example in batch]
    assert sorted(dealt) == sorted(drawn)
    for batch in itertools.chain(*by_rank):
        shape = packer.shape_for(batch)
        packed = Batch.pack(batch, shape)
        assert batch
        assert packed.packed_shape == shape in packer.shapes
        sequences = packed.input_ids[0].split(packed.cu_seqlens.diff().tolist())
        assert max(map(len, sequences)) <= shape.max_seqlen
        assert [x.tolist() for x in sequences[: len(batch)]] == [x.tolist() for x, _ in batch]
        assert packed.position_ids[0].tolist() == [n for x in sequences for n in range(len(x))]
        scored = [label for _, labels in batch for label in labels if label != IGNORE]
        assert [
            x for x in packed.select_lm_head_tokens(packed.labels).tolist() if x != IGNORE
        ] == scored


@given(lengths=st.lists(st.integers(1, 99), max_size=30), processes=st.integers(1, 4))
def test_batches_differ_by_at_most_one_row_s_tokens(lengths, processes):
    batches = Packer(token_budget=150, max_examples=99).assign_microbatches(lengths, processes)
    tokens = [sum(lengths[index] for index in batch) for batch in batches]
    assert len(batches) % processes == 0
    assert max(tokens) <= 150
    assert max(tokens) - min(tokens) <= max(lengths, default=0)


def test_a_row_longer_than_any_in_training_gets_a_batch_and_a_shape_of_its_own():
    packer, examples = Packer(10, 4, (PackedShape(16, 16, 6, 10),)), ListedExamples([3, 40, 3])
    batches = packer.batches_of([examples.example(index) for index in range(3)], 0, 1)
    assert [packer.shape_for(batch).tokens for batch in batches][:2] == [40, 16]


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("batch_size", "grad_accum", "processes"), [(16, 1, 1), (4, 2, 4)])
def test_few_positions_are_spare_and_as_many_as_planned(batch_size, grad_accum, processes, grouped):
    lengths = np.random.default_rng(0).lognormal(5.4, 0.7, 20_000).clip(8, 1024).astype(int)
    ranks = samplers(ListedExamples(lengths.tolist()), batch_size, grad_accum, processes, grouped)
    packer, size = ranks[0].packer, ranks[0].global_batch
    batches = [batch for step in range(256, 384) for batch in ranks[-1].batches(step * size)]
    shapes = [packer.shape_for(batch) for batch in batches]
    computed = sum(shape.tokens for shape in shapes)
    spare = 1 - sum(len(inputs) for batch in batches for inputs, _ in batch) / computed
    assert grouped or spare < 0.05  # grouped steps range over all sizes
    assert spare == pytest.approx(packer.padding_fraction, abs=0.02)
    assert len(packer.shapes) <= MAX_SHAPES + 1
    assert sum(shape.lm_head_tokens for shape in shapes) < 0.8 * computed


@given(tokens=st.lists(st.integers(1, 80), min_size=1, max_size=12), most=st.integers(1, 4))
def test_no_other_sizes_of_that_number_pad_less(tokens, most):
    tokens = np.array(tokens)
    sizes = packing._choose_padded_sizes(tokens, 80, most)
    assert sizes == sorted(set(sizes))
    assert (sizes[-1], len(sizes) <= most) == (80, True)
    others = itertools.combinations(range(8, 80, 8), len(sizes) - 1)
    least = min(packing._padding_fraction(tokens, [*smaller, 80]) for smaller in others)
    assert packing._padding_fraction(tokens, sizes) == least


def test_one_large_batch_in_a_hundred_does_not_set_the_budget():
    tokens = np.array([100] * 4 + [50] * 396)
    packer = plan_packing(LengthStats(tokens, tokens, 100, 400), 4, 4, 1, False, True)
    assert packer.token_budget == packer.shapes[-1].tokens == 200
    assert packer.assign_microbatches([100] * 4, 1) == [[0, 2], [1, 3]]


@given(lengths=st.lists(st.integers(1, 40), max_size=30), processes=st.integers(1, 4))
def test_batches_in_order_hold_each_example_once_and_within_the_limits(lengths, processes):
    examples = [(np.zeros(length), np.zeros(length)) for length in lengths]
    packer = Packer(token_budget=30, max_examples=4)
    by_rank = [packer.batches_in_order(examples, rank, processes) for rank in range(processes)]
    assert len({len(batches) for batches in by_rank}) == 1
    batches = [batch for own in by_rank for batch in own]
    assert [id(example) for batch in batches for example in batch] == [*map(id, examples)]
    assert all(len(batch) <= 4 for batch in batches)
    assert all(len(batch) < 2 or sum(len(x) for x, _ in batch) <= 30 for batch in batches)
