"""lm-eval's tasks give the figures of its own `hf` back end, and of the `rwkv` package."""

import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import rwkvtrain
from rwkvtrain.config.settings import Settings
from rwkvtrain.data.tokenization import vocabulary
from rwkvtrain.engine.rendezvous import Rendezvous, World
from tests import served
from tests.inference import helpers
from tests.models.io.test_export import in_the_rwkv_package
from tests.models.live import live_model
from tests.runs import ROOT, command, json_of, refused, train
from tests.test_docs import blocks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("lm-eval")]  # its import takes seconds

TEXTS = ["The value of", "An expression is an object that has a value, and a name", "It is"]
TEXTS += ["A function is called with", "the"]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": ["a", "the", "no such thing"],
        "doc_to_target": "label",
        "num_fewshot": 1,
        "fewshot_split": "test",
    },
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "writing": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 5},
    },
}


@pytest.fixture(autouse=True)
def lm_eval(monkeypatch):
    monkeypatch.setenv("HF_EVALUATE_OFFLINE", "1")
    return pytest.importorskip("lm_eval", reason="needs the tasks extra")


def write_task(folder, name, **config):
    files = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    usual = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    usual |= {"doc_to_text": "text", "doc_to_target": "text"}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(usual | config))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    records = ({"text": text, "label": n % 3} for n, text in enumerate(TEXTS))
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    for name, config in TASKS.items():
        write_task(folder, name, **config)
    (folder / "all.yaml").write_text(yaml.safe_dump({"group": "all", "task": list(TASKS)}))
    torch.save(live_model("SpikeGPT").state_dict(), folder / "spiking.pth")
    return folder


@pytest.fixture
def flags(home):
    model = ["--load_model", home / "spiking.pth", "--model_type", "SpikeGPT"]
    return ["evaluate", *model, "--task_dir", home]


def lm_of(model, batch_size=3, **flags):
    from rwkvtrain.evaluation.benchmarks.lm_eval_model import LmEvalModel

    return LmEvalModel(model, Settings().with_flags(**flags), batch_size, Rendezvous(World(), 0))


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("", {}, args, 0) for args in arguments]


def near(figures):
    return {
        k: pytest.approx(v, rel=1e-4) if isinstance(v, float) else v for k, v in figures.items()
    }


def hf_back_end(source, dtype="float32"):
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(source), device="cpu", dtype=dtype)


def assert_same_answers(ours, theirs, pairs, texts):
    found, expected = (lm.loglikelihood(requests(*pairs)) for lm in (ours, theirs))
    assert [nats for nats, _ in found] == pytest.approx([nats for nats, _ in expected], rel=1e-4)
    assert [greedy for _, greedy in found] == [greedy for _, greedy in expected]
    documents = requests(*((text,) for text in texts))
    expected = theirs.loglikelihood_rolling(documents)
    assert ours.loglikelihood_rolling(documents) == pytest.approx(expected, rel=1e-4)
    options = [{"until": ["e", "."], "max_gen_toks": 8}, {"max_new_tokens": 4}]
    prompts = requests(*((text, option) for option in options for text in texts))
    assert ours.generate_until(prompts) == theirs.generate_until(prompts)
    return found


# With BOS; with learned positions; with altered logits.
@pytest.mark.parametrize("kind", ["llama", "gpt2", "cohere"])
def test_every_kind_of_request_is_answered_as_by_the_hf_back_end(tmp_path, kind, capsys):
    served.write_tokenizer(tmp_path)
    served.write_model(tmp_path, kind, intermediate_size=48, max_position_embeddings=16)
    pairs = [(text, ending) for text in ["", "It is ", *TEXTS] for ending in (" a", " the", " x y")]
    ours = lm_of(rwkvtrain.load_model(tmp_path))
    assert_same_answers(ours, hf_back_end(tmp_path), pairs, TEXTS)
    assert "is cut off, to fit a window of 16 tokens" in capsys.readouterr().err


def test_pythia_on_lambada_is_as_by_the_hf_back_end(shared):
    name = "EleutherAI/pythia-70m"
    try:
        model = rwkvtrain.load_model(name)
    except ValueError as error:
        if "the Hub did not supply it" not in str(error):
            raise
        pytest.skip(f"needs {name} from the Hub")
    lines = (shared / "data/lambada-200.jsonl").read_text(encoding="utf-8").splitlines()
    texts = [json.loads(line)["text"].rpartition(" ") for line in lines[:6]]
    pairs = [(context, f" {word}") for context, _, word in texts]
    # This model's logits are near 1,000, so in fp32 the order of a sum would show in the result.
    ours, theirs = lm_of(model.double(), 1), hf_back_end(name, "float64")
    found = assert_same_answers(ours, theirs, pairs, TEXTS[:1])
    assert {greedy for _, greedy in found} == {True, False}


def test_the_figures_are_those_of_lm_eval_s_own_run(tmp_path, home, lm_eval):
    from lm_eval.tasks import TaskManager

    served.write_tokenizer(tmp_path)
    served.write_model(tmp_path)
    found = rwkvtrain.evaluate.run(load_model=tmp_path, tasks="all", task_dir=home, limit=4)
    manager = TaskManager(include_path=home, include_defaults=False)
    expected = lm_eval.simple_evaluate(
        hf_back_end(tmp_path), tasks=["all"], task_manager=manager, limit=4
    )
    assert found["tasks"].keys() == expected["results"].keys()
    for name, figures in expected["results"].items():
        assert found["tasks"][name] == near(figures)
    assert found["protocol"]["tasks"]["n-shot"] == expected["n-shot"]


def test_log_likelihoods_are_the_rwkv_package_s(shared, monkeypatch):
    path = shared / "checkpoints/rwkv7-trained.pth"
    theirs, expected = in_the_rwkv_package(path, 7, monkeypatch), []
    pairs = [(text, ending) for text in TEXTS[:3] for ending in (" the", " thy")]
    for context, ending in pairs:
        tokens = list(f"{context}{ending}".encode())
        logs = theirs.forward(tokens[:-1], None, full_output=True)[0].log_softmax(-1)
        expected.append(logs[range(-4, 0), tokens[-4:]].sum().item())
    found = lm_of(rwkvtrain.load_model(path))
    nats = [nats for nats, _ in found.loglikelihood(requests(*pairs))]
    assert nats == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["RWKV-4", "SpikeGPT", "RWKV-5", "RWKV-6", "RWKV-7"])
def test_a_batch_is_continued_as_each_prompt_alone(tmp_path, family):
    torch.save(live_model(family, vocab_size=128).state_dict(), tmp_path / "model.pth")
    (tmp_path / "vocab.json").write_text(json.dumps({n: chr(n) for n in range(128)}))
    model = rwkvtrain.load_model(tmp_path / "model.pth", family, tokenizer=tmp_path / "vocab.json")

    @settings(max_examples=4)
    @given(st.lists(st.text("abc ", min_size=1), min_size=2, max_size=4), st.sampled_from([0, 0.8]))
    def check(prompts, temperature):
        options = {"until": ["e"], "max_gen_toks": 6, "temperature": temperature}
        asked = requests(*((text, options) for text in prompts))
        found = lm_of(model, seed=0).generate_until(asked)
        alone = lm_of(model, seed=0)
        assert found == [alone.generate_until([request])[0] for request in asked]
        if not temperature:
            flags = {"stop": "e", "max_new_tokens": 6, "temperature": 0}
            assert found == [model.generate(text, **flags) for text in prompts]

    check()


@pytest.mark.parametrize("kind", ["RWKV-7", "llama"])
def test_a_task_s_draws_depend_on_no_batch_and_no_other_task(tmp_path, capsys, kind):
    if kind == "llama":
        served.write_tokenizer(tmp_path)
        served.write_model(tmp_path)
    source = {"source": tmp_path} if kind == "llama" else helpers.write(kind, tmp_path)
    model = rwkvtrain.load_model(**source)
    options = {"until": [], "max_gen_toks": 8, "do_sample": True, "temperature": 3.0}
    asked = requests(*((text, options) for text in ["The"] * 4 + ["It is a", "A"]))
    texts = lm_of(model, seed=1).generate_until(asked)
    assert len(set(texts)) == len(texts)
    for batch_size in (1, 4):
        assert lm_of(model, batch_size, seed=1).generate_until(asked) == texts
    assert not set(lm_of(model, seed=2).generate_until(asked)) & set(texts)

    (other,) = requests(("The", options))
    other.task_name = "other"
    assert lm_of(model, seed=1).generate_until([other, *asked])[1:] == texts

    capsys.readouterr()
    fresh = lm_of(model).generate_until(asked)
    (seed,) = re.findall(r"--seed (\d+)", capsys.readouterr().err)
    assert lm_of(model, seed=int(seed)).generate_until(asked) == fresh
    assert lm_of(model).generate_until(asked) != fresh

    greedy = requests(("The", options | {"do_sample": False, "temperature": 0}))
    narrowed = requests(("The", options | {"top_k": 1}))
    assert lm_of(model).generate_until(narrowed) == lm_of(model).generate_until(greedy)


def test_the_manual_s_own_task_runs(flags, home, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("rwkvtrain.evaluation.benchmarks.harness._BOOTSTRAP_SAMPLES", 10)
    (tmp_path / "task.yaml").write_text(*blocks(ROOT / "docs/evaluating.md", "yml"))
    (tmp_path / "lambada.jsonl").write_bytes((home / "data.jsonl").read_bytes())
    found = json_of(capsys, *flags, "--task_dir", tmp_path, "--tasks", "last_word")["tasks"]
    assert found["last_word"]["perplexity,none"] > 1


def test_a_text_and_tasks_together_give_both(flags, home, capsys):
    text, tasks = ["--data_file", home / "data.jsonl"], ["--tasks", "choice,rolling", "writing"]
    both = json_of(capsys, *flags, *text, *tasks, "--batch_size", "auto")
    alone = json_of(capsys, *flags, *tasks, "--batch_size", 1)
    assert alone.keys() == {"tasks", "protocol"}
    for name in TASKS:
        assert both["tasks"][name] == near(alone["tasks"][name])
    assert both["loss"] == pytest.approx(json_of(capsys, *flags[:-2], *text)["loss"], abs=1e-5)
    _, out, err = command(capsys, *flags, *text, *tasks, "--limit", 2)
    assert "bits per byte" in out
    assert ["choice", "1", "2", "of", "5", "acc"] in [line.split()[:6] for line in out.splitlines()]
    assert "Looking through" not in err


def test_an_adapter_is_scored_with_its_changes(tmp_path, home, text_file):
    torch.save(live_model("RWKV-7").state_dict(), base := tmp_path / "base.pth")
    sizes = {"n_layer": None, "n_embd": None}
    run = train(tmp_path / "run", text_file, load_model=base, lora_rank=2, **sizes)
    before, after = (
        rwkvtrain.evaluate.run(load_model=model, tasks="rolling", task_dir=home)["tasks"]["rolling"]
        for model in (base, run.final)
    )
    assert after["bits_per_byte,none"] < before["bits_per_byte,none"] - 0.01


def test_processes_share_out_the_requests_and_all_learn_every_result(home, monkeypatch):
    from rwkvtrain.evaluation.benchmarks import lm_eval_model as module

    monkeypatch.setattr(module, "_RESULTS_AT_ONCE", 3)
    model, store = (
        rwkvtrain.load_model(home / "spiking.pth", "SpikeGPT"),
        torch.distributed.HashStore(),
    )
    pairs = requests(*((text, ending) for text in TEXTS for ending in ("a", "b", "cd")))
    prompts = requests(*((text, {"max_gen_toks": 3, "temperature": 1.0}) for text in TEXTS))

    # Each process comes up with a seed of its own, and the first one's has to count.
    own = threading.local()
    monkeypatch.setattr(module.draws, "fresh_seed", lambda: own.rank)

    def answers(world):
        """Threads stand in for processes, each of which would take seconds to import lm-eval."""
        own.rank = world.rank
        rendezvous = Rendezvous(world, 0)
        rendezvous._store = store if world.size > 1 else None
        asked = module.LmEvalModel(model, Settings(), 2, rendezvous)
        return asked.loglikelihood(pairs), asked.generate_until(prompts)

    alone = answers(World())
    with ThreadPoolExecutor(4) as pool:  # one of the four gets no prompt
        assert list(pool.map(answers, [World(rank, 4) for rank in range(4)])) == [alone] * 4


def test_a_task_that_runs_code_is_refused_before_it_is_imported(flags, tmp_path, capsys):
    (tmp_path / "hook.py").write_text("open(__file__ + '.ran', 'w')")
    config = "task: coding\ntag: code\nunsafe_code: true\nprocess_results: !function hook.run"
    (tmp_path / "coding.yaml").write_text(config)
    (tmp_path / "suite.yaml").write_text("group: suite\ntask: [{task: coding, num_fewshot: 1}]")
    for name in ("coding", "code", "suite"):
        assert "runs code" in refused(capsys, *flags, "--task_dir", tmp_path, "--tasks", name)
    assert not (tmp_path / "hook.py.ran").exists()


def test_mistakes(flags, home, tmp_path, capsys, monkeypatch):
    from lm_eval.tasks import manager

    # lm-eval's own tasks take many seconds to index.
    monkeypatch.setattr(manager, "__file__", str(home / "manager.py"))
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "data.jsonl").write_text('{"text": "a"}')
    (tmp_path / "broken.yaml").write_text("task: broken\n  a: b")
    write_task(tmp_path, "field", doc_to_text="{{absent}}")
    write_task(tmp_path, "remote", dataset_path="nobody/nothing", dataset_kwargs=None)
    write_task(tmp_path, "moved", dataset_kwargs={"data_files": "absent.jsonl"})
    for words, message in (
        ([], "--task_dir is for --tasks"),
        (["--tasks", "choise"], "Did you mean choice?"),
        (["--tasks", "broken"], "broken.yaml is skipped"),
        (["--tasks", "field"], "'absent' is undefined"),
        (["--tasks", "remote"], "comes from the Hugging Face Hub"),
        (["--tasks", "moved"], "from the working folder"),
        (["--tasks", "choice", "--ctx_len", 4], "Use a larger --ctx_len"),
        (["--tasks", "choice", "--carry_state"], "changes no task"),
        (["--tasks", "choice", "--task_dir", "absent"], "is no folder"),
    ):
        assert message in refused(capsys, *flags, "--task_dir", tmp_path, *words)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "pip install 'lm-eval>=" in refused(capsys, *flags, "--tasks", "choice")


@pytest.mark.parametrize("chat", [False, True])
def test_shots_and_the_chat_template_are_as_in_lm_eval(lm_eval, home, tmp_path, capsys, chat):
    from lm_eval.tasks import TaskManager

    served.write_tokenizer(tmp_path, "plain")
    served.write_model(tmp_path, max_position_embeddings=512)
    names = ["choice", "writing"]
    theirs = lm_eval.simple_evaluate(
        hf_back_end(tmp_path),
        tasks=names,
        task_manager=TaskManager(include_path=home, include_defaults=False),
        num_fewshot=2,
        apply_chat_template=chat,
        bootstrap_iters=0,
    )
    from rwkvtrain.evaluation.benchmarks.lm_eval_model import LmEvalModel

    seen = []
    with pytest.MonkeyPatch.context() as patch:
        for name in ("loglikelihood", "generate_until"):
            real = getattr(LmEvalModel, name)
            patch.setattr(
                LmEvalModel, name, lambda *x, real=real: seen.append(real(*x)) or seen[-1]
            )
        words = [
            "--load_model",
            tmp_path,
            "--task_dir",
            home,
            "--tasks",
            *names,
            "--num_fewshot",
            2,
        ]
        ours = json_of(capsys, "evaluate", *words, f"--apply_chat_template={chat}")
    assert ours["protocol"]["tasks"]["n-shot"] == theirs["n-shot"] == dict.fromkeys(names, 2)
    scores, texts = sorted(seen, key=len, reverse=True)
    expected = [x[0][0] for sample in theirs["samples"]["choice"] for x in sample["resps"]]
    assert [nats for nats, _ in scores] == pytest.approx(expected, rel=1e-4)
    assert texts == [sample["resps"][0][0] for sample in theirs["samples"]["writing"]]


def test_a_model_without_a_template_is_asked_in_rwkvs_form():
    model = live_model()
    model.tokenizer = vocabulary.load("bytes")
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    lm = lm_of(model, apply_chat_template=True)
    assert lm.apply_chat_template(turns[:1]) == "User: Q\n\nAssistant:"
    assert lm.apply_chat_template(turns, add_generation_prompt=False) == "User: Q\n\nAssistant: A"


def test_a_task_with_beams_gets_what_the_hf_back_end_gives(tmp_path):
    helpers.write("llama", tmp_path)
    (tmp_path / "generation_config.json").unlink()
    options = {"until": ["~"], "max_gen_toks": 6, "num_beams": 3}
    asked = requests(("The value", options), ("Of the", options))
    expected = hf_back_end(tmp_path).generate_until(asked)
    assert lm_of(rwkvtrain.load_model(tmp_path)).generate_until(asked) == expected
