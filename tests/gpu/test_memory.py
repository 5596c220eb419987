"""What runs of full size take of a simulated card, beside what they were planned to take."""

import json
import re
import threading

import pytest
import torch

from rwkvtrain.base import files
from rwkvtrain.config.settings import Settings
from rwkvtrain.objectives.next_token import NextTokenObjective
from rwkvtrain.ops import catalogue
from rwkvtrain.ops.choice import build_backend
from rwkvtrain.planning import batching, cards
from rwkvtrain.planning.cluster import Cluster
from rwkvtrain.planning.costs import Costs
from rwkvtrain.planning.model_stats import ModelStats
from rwkvtrain.tools.bench.steps import live_model
from tests import forking, simulator
from tests.rewards.helpers import GAME
from tests.runs import as_flags, json_of
from tests.simulator import blank_models
from tests.simulator import cards as simulated
from tests.simulator.recipes import RECIPES, flags_for
from tests.simulator.watching import blank_weights_unread

pytestmark = [pytest.mark.without_values, pytest.mark.simulated_only]

CARD = torch.device("cuda", 0)
# What is said of weights that are all zero, and of bytes in place of the model's tokenizer.
OF_THE_STAND_INS = re.compile("warning: (--tokenizer bytes has|That was close|No variant of)")


def watched(flags, card="V100", processes=1, driver=simulated.NEWEST_DRIVER):
    """What tests/simulator/watching.py found, with all that the run wrote to stderr."""
    environment = simulated.variables(card, processes, values=False, driver=driver)
    ran = forking.run_ranks(processes, "tests.simulator.watching", *flags, environment=environment)
    assert ran.returncode == 0, ran.stderr
    said = [line for line in ran.stderr.splitlines() if not OF_THE_STAND_INS.match(line)]
    return json.loads(ran.stdout.splitlines()[-1]) | {"stderr": said}


def test_every_recipe_for_a_gpu_is_here():
    bundled = {path.stem for path in (files.bundled("configs") / "recipes").glob("*.yaml")}
    assert bundled - set(RECIPES) == {"enwik8-small"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_takes_its_planned_memory_and_starts_without_a_warning(recipe, tmp_path, capsys):
    flags, stand_ins = flags_for(recipe, tmp_path), RECIPES[recipe]
    run = watched(flags, stand_ins.card, stand_ins.cards)
    with blank_weights_unread():
        plan = json_of(capsys, "plan", *flags, "--gpus", stand_ins.gpus)
    assert (run["stderr"], plan["warnings"]) == ([], [])
    assert run["batch_size"] == plan["batch_size"]
    assert run["graphs"] == ("graphs" in plan["memory_parts"])
    assert plan["memory_bytes"] == pytest.approx(run["peak_bytes"], rel=0.1)


@pytest.mark.parametrize(
    ("recipe", "card", "processes", "more"),
    [
        ("spikegpt-216m-wikitext-2", "V100", 1, ["--grad_cp"]),
        ("rwkv4-enwik8", "T4", 1, ["--model_type=RWKV-6", "--grad_cp", "--ctx_len=4096"]),
        ("rwkv4-169m-wikitext-2", "RTX2060", 2, []),
        ("gpt2-wikitext-2", "RTX3070", 1, []),
        ("new-language", "RTX2060", 1, []),
    ],
    ids=str,
)
def test_the_largest_batch_keeps_its_graphs(recipe, card, processes, more, tmp_path):
    flags = [*flags_for(recipe, tmp_path), "--batch_size=auto", *more, "--passes=3"]
    # With that many divisors, the global batch leaves the search free.
    run = watched(
        [*flags, f"--global_batch={120 * processes}", "--warmup_steps=1"], card, processes
    )
    assert run["graphs"]
    assert not [line for line in run["stderr"] if re.search("memory|fit|room", line)]
    assert run["peak_bytes"] > 0.7 * (simulated.CARDS[card].memory_mib << 20)


def test_what_deepspeed_frees_at_its_start_is_not_pinned(tmp_path, text_file):
    settings = {"load_model": blank_models.write("rwkv7-0.4b", tmp_path), "tokenizer": "bytes"}
    settings |= {"data_file": text_file, "ctx_len": 64, "proj_dir": tmp_path / "run"}
    run = watched(as_flags(**settings, deepspeed="zero2", cuda_graphs="off"))
    assert run["pinned_bytes"] < 200 << 20  # the block has 1,720 MiB


@pytest.mark.parametrize("graphs", ["off", "on"])
def test_zero2_adds_up_gradients_in_its_planned_memory(graphs, tmp_path, text_file, capsys):
    settings = {"load_model": blank_models.write("rwkv7-0.4b", tmp_path), "tokenizer": "bytes"}
    settings |= {"data_file": text_file, "ctx_len": 512, "proj_dir": tmp_path / "run"}
    flags = as_flags(**settings, deepspeed="zero2", cuda_graphs=graphs, batch_size=4, grad_accum=2)
    run = watched(flags, processes=2)
    with blank_weights_unread():
        plan = json_of(capsys, "plan", *flags, "--gpus=2xV100")
    assert plan["memory_bytes"] == pytest.approx(run["peak_bytes"], rel=0.1)


def test_ddp_holds_an_accumulated_gradient_once(tmp_path):
    flags = flags_for("rwkv4-169m-wikitext-2", tmp_path)
    flags += ["--batch_size=4", "--cuda_graphs=off", "--eval_windows=4"]
    once, summed = (watched([*flags, f"--global_batch={n}"], processes=2) for n in (8, 16))
    gradient_bytes = 4 * 169e6
    assert summed["peak_bytes"] - once["peak_bytes"] < 0.1 * gradient_bytes


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("rwkv7-0.4b", ["--config=rwkv7-chat-lora"]),
        ("llama-1b", ["--lora_rank=16", "--batch_size=16"]),
    ],
)
def test_chats_of_real_lengths_replay_in_their_planned_memory(
    model, flags, shared, tmp_path, capsys
):
    flags = [*flags, f"--load_model={blank_models.write(model, tmp_path)}", "--tokenizer=bytes"]
    flags += [
        f"--data_file={shared}/data/chats.jsonl",
        f"--proj_dir={tmp_path}/run",
        "--eval_windows=16",
    ]
    run = watched(flags)
    with blank_weights_unread():
        plan = json_of(capsys, "plan", *flags, "--gpus=V100")
    assert run["graphs"]
    assert run["launches"] < 100
    assert plan["padding"] < 0.04
    assert plan["memory_bytes"] == pytest.approx(run["peak_bytes"], rel=0.1)


def test_mistral_plays_and_learns_on_two_cards_in_its_planned_memory(tmp_path, capsys):
    games, code = tmp_path / "games.jsonl", tmp_path / "rewards.py"
    games.write_text("\n".join(json.dumps({"secret": 1 + n % 7}) for n in range(64)))
    # Without values all answers are alike, and a group of equal rewards would be skipped.
    code.write_text("def place(completions, **_):\n    return list(range(len(completions)))\n")
    flags = [f"--load_model={blank_models.write('mistral-7b', tmp_path)}", "--tokenizer=bytes"]
    flags += ["--quant=nf4", "--lora_rank=16", "--grad_cp", f"--proj_dir={tmp_path}/run"]
    flags += ["--objective=grpo", f"--data_file={games}", f"--environment={GAME}"]
    flags += [f"--reward={code}:place", "--max_turns=2", "--max_new_tokens=3", "--ctx_len=512"]
    flags += ["--samples=8", "--batch_size=8", "--global_batch=16", "--max_steps=4"]
    run = watched(flags, "V100-32GB", 2)
    with blank_weights_unread():
        plan = json_of(capsys, "plan", *flags, "--gpus=2xV100-32GB")
    assert (run["stderr"], plan["warnings"]) == ([], [])
    assert run["means"]["frac_reward_zero_std"] == 0
    assert run["means"]["completion_length"] == 2 * 3
    assert run["graphs"]
    assert run["replayed"] > 1000
    assert plan["memory_bytes"] == pytest.approx(run["peak_bytes"], rel=0.1)


def test_a_lora_under_zero_gets_buckets_of_its_own_size(tmp_path):
    flags = [*flags_for("gpt2-wikitext-2", tmp_path), "--lora_rank=16", "--batch_size=1"]
    plain, zero = watched(flags), watched([*flags, "--deepspeed=zero2"])
    assert zero["peak_bytes"] - plain["peak_bytes"] < 50 << 20


def costs_of_a_small_model():
    settings = Settings(n_layer=2, n_embd=64, ctx_len=1024, precision="fp16")
    model = live_model(settings, torch.device("cpu"))
    costs = Costs(settings.plan, ModelStats.of(model), Cluster(cards.detect(CARD), 1, 0, False))
    return NextTokenObjective(model), costs


def test_the_search_leaves_nothing_on_the_card():
    objective, costs = costs_of_a_small_model()
    batching.largest_by_trial(objective, costs, CARD, 1)  # cuBLAS keeps its workspace
    before = torch.cuda.memory_allocated()
    assert batching.largest_by_trial(objective, costs, CARD, 64) == 64
    assert torch.cuda.memory_allocated() == before


def test_a_trial_that_fails_in_backward_is_cleared_before_the_next(monkeypatch):
    objective, costs = costs_of_a_small_model()
    batching.largest_by_trial(objective, costs, CARD, 1)
    before, threads, real = torch.cuda.memory_allocated(), set(), NextTokenObjective.forward

    def run_out(_):
        threads.add(threading.current_thread())
        raise torch.OutOfMemoryError("CUDA out of memory")

    def forward(*arguments):
        loss = real(*arguments)
        loss.loss_sum.register_hook(run_out)
        return loss

    monkeypatch.setattr(NextTokenObjective, "forward", forward)
    assert batching.largest_by_trial(objective, costs, CARD, 8) == 0
    assert torch.cuda.memory_allocated() == before
    assert threads == {threading.current_thread()}  # another would race with the next trial


def load_a_module_on_a_full_card():
    x = torch.ones(1, 1, 8, device=CARD)
    with simulator.memory_withheld(1 << 40):
        build_backend("cuda", 1024, CARD).run(catalogue.SQUARED_RELU, x)


def allocate_outside_the_allocator():
    raise torch.AcceleratorError("CUDA error: out of memory")


def allocate_too_much():
    torch.empty(1 << 40, device=CARD)


@pytest.mark.parametrize(
    "fail", [load_a_module_on_a_full_card, allocate_outside_the_allocator, allocate_too_much]
)
def test_each_lack_of_memory_quietly_means_that_a_batch_does_not_fit(fail, monkeypatch, capfd):
    def forward(self, batch, real=NextTokenObjective.forward):
        return real(self, batch) if len(batch.input_ids) <= 5 else fail()

    monkeypatch.setattr(NextTokenObjective, "forward", forward)
    assert batching.largest_by_trial(*costs_of_a_small_model(), CARD, 16) == 5
    assert capfd.readouterr().err == ""
    assert torch.cuda.get_per_process_memory_fraction() == 1
