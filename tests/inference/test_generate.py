import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rwkvtrain
from rwkvtrain.config.settings import Settings
from rwkvtrain.data.tokenization.tokenizers import ByteTokenizer
from rwkvtrain.inference import sampling
from tests.runs import command, json_of, train


@pytest.fixture(scope="module")
def final(tmp_path_factory, text_file):
    return train(tmp_path_factory.mktemp("model"), text_file, max_steps=100, lr_init=1e-2).final


def generated(capsys, final, *flags):
    flags = ("--prompt", "The ", "--max_new_tokens", 30, *flags)
    status, out, err = command(capsys, "generate", "--load_model", final, *flags)
    assert status == 0, err
    return out


def test_greedy_text_is_what_the_parallel_model_predicts(capsys, final):
    tokens = list(generated(capsys, final, "--temperature", 0).encode()[:-1])
    logits = rwkvtrain.load_model(final)(torch.tensor([tokens])).logits
    assert logits[0, 3:-1].argmax(-1).tolist() == tokens[4:]
    assert len(tokens) == 34


def test_the_seed_fixes_the_text(capsys, final):
    texts = [generated(capsys, final, "--seed", seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("limits", "allowed"),
    [({"top_p": 1}, {0, 1, 2, 3}), ({"top_p": 0.75}, {1, 2}), ({"top_k": 1}, {2})],
)
def test_top_p_and_top_k(limits, allowed):
    logits, generator = torch.tensor([0.1, 0.3, 0.5, 0.1]).log(), torch.Generator().manual_seed(0)
    assert {sampling.pick(logits, Settings(**limits), generator) for _ in range(200)} == allowed


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_streaming_never_splits_a_character(text):
    assert list(filter(None, sampling.stream_text(text.encode(), [32], ByteTokenizer()))) == [*text]


def test_evaluate_scores_every_token_but_the_first_at_any_batch_size(capsys, final, tmp_path):
    (path := tmp_path / "a.txt").write_text("one two three\n" * 5)
    flags = ["evaluate", "--load_model", final, "--data_file", path, "--ctx_len", 100]
    tokens = torch.tensor([list(path.read_bytes())])
    logits = rwkvtrain.load_model(final)(tokens).logits
    loss = torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:])
    found = json_of(capsys, *flags)
    assert (found["tokens"], found["loss"]) == (69, pytest.approx(loss.item(), abs=1e-4))
    assert found["ppl"] == pytest.approx(2 ** found["bits_per_byte"])
    assert found["word_ppl"] == pytest.approx(found["ppl"] ** (69 / 20))
    strided = [json_of(capsys, *flags[:-1], 16, "--stride", 5, "--batch_size", n) for n in (1, 7)]
    assert strided[0]["tokens"] == 69
    assert strided[0]["loss"] == pytest.approx(strided[1]["loss"], abs=1e-5)


def test_carried_state_equals_one_long_window(capsys, final, text_file):
    flags = ["evaluate", "--load_model", final, "--data_file", text_file, "--valid_fraction", 0.02]
    whole, carried, apart = (
        json_of(capsys, *flags, "--ctx_len", *more)["loss"]
        for more in ([1000], [7, "--carry_state"], [7])
    )
    assert carried == pytest.approx(whole, abs=1e-5)
    assert abs(apart - whole) > 0.01
