"""--group_by_length: little padding, in an order that is still a function of the position."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rwkvtrain.data import order
from rwkvtrain.data.examples import Conversations, Windows
from rwkvtrain.data.mixture import Mixture
from rwkvtrain.data.sampler import Sampler
from rwkvtrain.data.subsets import Subset
from tests import worker
from tests.data.helpers import corpus_of
from tests.runs import TINY, as_flags, assert_same_bits, json_of


class Numbered:
    """Examples that consist of their own number."""

    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def example(self, index, pass_number=0):
        return (np.full(self.lengths[index], index),) * 2


def chats(path, lengths):
    examples = [
        {"prompt": "Hi", "response": f"{n:04}".ljust(size, "x")} for n, size in enumerate(lengths)
    ]
    path.write_text("\n".join(map(json.dumps, examples)))
    return path


def steps_of(examples, count, batch_size, grad_accum=1, processes=1, seed=0):
    """By step and by process, its batches."""
    size = batch_size * grad_accum * processes
    ranks = [
        Sampler(examples, seed, batch_size, grad_accum, rank, processes, size)
        for rank in range(processes)
    ]
    return [[rank.batches(step * size) for rank in ranks] for step in range(count)]


def positions(batches):
    return sum(len(batch) * max(len(inputs) for inputs, _ in batch) for batch in batches)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=90), st.integers(1, 12), st.integers(1, 4))
def test_each_row_comes_once_in_each_pass_wherever_a_run_joins(lengths, global_batch, pool_steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "_STEPS_IN_A_POOL", pool_steps)
        examples, count = Numbered(lengths), len(lengths)
        draws = list(map(order.GroupedByLength(examples, 1, global_batch).locate, range(3 * count)))
        for number in range(3):
            assert sorted(draws[number * count :][:count]) == [(n, number) for n in range(count)]
        for at in range(0, 3 * count, 17):
            assert order.GroupedByLength(examples, 1, global_batch).locate(at) == draws[at]


def test_steps_are_the_same_for_any_split_and_come_in_no_order_of_length():
    examples = Numbered(np.random.default_rng(0).integers(10, 100, 1003))

    def numbers(*layout, seed=0):
        steps = steps_of(examples, 130, *layout, seed=seed)
        return [sorted(x[0] for own in step for b in own for x, _ in b) for step in steps]

    alone = numbers(8)
    assert alone == numbers(2, 2, 2) == numbers(1, 1, 8) != numbers(8, seed=1)
    lengths = [examples.lengths[step[0]] for step in alone[:125]]
    assert abs(np.corrcoef(lengths, range(125))[0, 1]) < 0.35


@pytest.mark.parametrize("spread", ["even", "long tail"])
def test_tenfold_lengths_give_under_5_percent_padding_and_like_work(tmp_path, spread):
    random = np.random.default_rng(0)
    lengths = random.integers(30, 480, 3001)
    if spread == "long tail":
        lengths = random.lognormal(4.2, 0.6, 3001).clip(30, 480).astype(int)
    lengths[2900] = 490
    examples = Conversations(
        Subset.whole(corpus_of(chats(tmp_path / "c.jsonl", lengths))), 1024, ""
    )
    steps = steps_of(examples, 400, batch_size=4, processes=2)
    work = np.array([[positions(own) for own in step] for step in steps])
    used = sum(len(x) for step in steps for own in step for batch in own for x, _ in batch)
    assert 1 - used / work.sum() < 0.05
    assert work.max(1).sum() < 1.05 * work.mean(1).sum()
    assert work[0, 0] == work.max() == 4 * len(examples.example(2900)[0])


def test_a_mixture_keeps_its_shares_over_a_pool():
    mixture = Mixture([Numbered([2, 3, 4] * 400), Windows(np.arange(9001), 9)], [3, 1])
    draws = map(order.GroupedByLength(mixture, 0, 4).locate, range(order.pool_size(4)))
    assert sum(draw.example >= 1200 for draw in draws) == order.pool_size(4) / 4


@pytest.fixture
def flags(tmp_path):
    lengths = np.random.default_rng(0).integers(4, 220, 120).clip(4, None) ** 2 // 220 + 4
    return TINY | {
        "data_file": chats(tmp_path / "c.jsonl", lengths),
        "ctx_len": 256,
        "packing": "off",
    }


def test_the_plan_knows_the_padding_and_suggests_the_flag(flags, capsys):
    plain = json_of(capsys, "plan", *as_flags(**flags, gpus="V100"))
    grouped = json_of(capsys, "plan", *as_flags(**flags, gpus="V100", group_by_length=True))
    assert plain["padding"] > 0.3 > 0.05 > grouped["padding"] > 0
    assert "--group_by_length" in plain["better"]
    assert not any("padding" in warning for warning in grouped["warnings"])


def test_it_resumes_to_the_same_bits_and_keeps_its_order_at_another_batch(tmp_path, flags, capsys):
    flags |= {"group_by_length": True, "max_steps": 6}
    worker.run(**flags, proj_dir=tmp_path / "alone")
    for name, more in (("resumed", {}), ("doubled", {"grad_accum": 2, "max_steps": 4})):
        worker.run(**flags, proj_dir=tmp_path / name, signal_at=2)
        worker.run(**flags | more, proj_dir=tmp_path / name, resume=True)
    assert_same_bits(tmp_path / "alone", tmp_path / "resumed")
    assert "stay grouped for a global batch of 4" in capsys.readouterr().err

    def seen(name):
        steps = json.loads((tmp_path / f"{name}.rank0.json").read_text())
        return sorted(bytes(example).rstrip(b"\0") for step in steps.values() for example in step)

    assert seen("doubled") == seen("alone")
