"""A study over seeds and one swept number, as tables and charts."""

import shutil
import statistics
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure

import rwkvtrain
from rwkvtrain.tools.report import charts, groups, history
from tests.runs import command, execute, refused, train
from tests.tools.test_report import Page, recorded

AWKWARD = "[a]_b|c&d%e#f$g{h}~^\\x<b>*--"


def write_study(folder, rates, seeds=3):
    folder.mkdir()
    for rate in rates:
        for seed in range(seeds):
            lines = [(0, {"valid_loss": 5.0}), (1, {"loss": 4.0})]
            lines.append((1, {"valid_loss": 1 + 100 * rate + seed / 10}))
            name = folder / f"lr{rate:g}-seed{seed}"
            recorded(name, *lines, lr_init=rate, lr_final=rate / 10, seed=seed, proj_dir=str(name))
    return folder


@pytest.fixture
def study(tmp_path):
    return write_study(tmp_path / "study", (0.01, 0.003, 0.001))


def test_seeds_are_one_row_everywhere_but_in_the_csv(study, tmp_path, capsys):
    said = command(capsys, "report", study, "--output", tmp_path / "a.md")[1]
    assert "lr0.003-seed* 0.003 3 4.0000 ± 0.0000 1.4000 ± 0.1000" in " ".join(said.split())
    rows = (tmp_path / "a.md").read_text().splitlines()[4:]
    assert rows[0] == r"| lr0.001-seed\* | 0.001 | 3 | 4.0000 ± 0.0000 | 1.2000 ± 0.1000 |"
    assert len(rows) == 3
    for name in ("a.tex", "a.csv", "a.html", "a.md", "a.tex"):
        rwkvtrain.report.run([study], output=tmp_path / name)
    assert r"2.1000 $\pm$ 0.1000 \\" in (tmp_path / "a.tex").read_text()
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 1 + 9
    assert "1.4000 ± 0.1000" in Page(tmp_path / "a.html").text
    for name in ("a.md", "a.tex"):
        with (tmp_path / name).open("a") as file:
            file.write("\nAs the table shows, ...\n")
        assert "is no report" in refused(capsys, "report", study, "--output", tmp_path / name)


def test_seeds_are_one_curve_and_the_swept_number_gets_a_chart(study, tmp_path):
    rwkvtrain.report.run(runs=study, output=tmp_path / "a.svg")
    texts = list(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert "Valid. loss against --lr_init" in texts
    assert sum("mean ± deviation of 3 seeds" in text for text in texts) == 3
    assert (tmp_path / "a.svg").read_text().count("PolyCollection") == 3 * 2


def test_a_spike_of_one_seed_leaves_the_band_on_the_logarithmic_axis(tmp_path):
    for seed, norm in enumerate((1.0, 2.0, 100.0)):
        recorded(tmp_path / f"seed{seed}", (1, {"loss": 4.0, "grad_norm": norm}), seed=seed)
    axes = Figure().subplots()
    charts._draw(axes, groups.by_seed(history.read_all([str(tmp_path)])), "grad_norm")
    (band,) = axes.collections
    assert band.get_paths()[0].vertices[:, 1].min() == 1


def test_real_runs_are_grouped_unless_more_than_the_seed_differs(tmp_path, text_file):
    flags = {"valid_fraction": 0.01, "max_steps": 2}
    text_file = shutil.copy(text_file, tmp_path / "text.txt")
    losses = [train(tmp_path / f"s{n}", text_file, **flags, seed=n).valid_loss for n in (1, 2)]
    train(tmp_path / "wider", text_file, **flags, seed=3, n_embd=32)
    train(tmp_path / "unfinished", text_file, **flags, seed=4, time_limit=0.001)
    text_file.write_bytes(text_file.read_bytes()[:3000])
    train(tmp_path / "text changed", text_file, **flags, seed=5)
    shutil.copytree(tmp_path / "s1", tmp_path / "the same seed")
    first, *others = rwkvtrain.report.run(runs=tmp_path, output=tmp_path / "a.md")["rows"]
    assert (first["runs"], len(others)) == (["s1", "s2"], 4)
    assert first["Valid. loss"] == {
        "mean": statistics.mean(losses),
        "deviation": statistics.stdev(losses),
    }


def test_tables_take_any_number_of_runs(tmp_path, capsys):
    study = write_study(tmp_path / "study", [n / 1000 for n in range(1, 31)], seeds=1)
    assert len(rwkvtrain.report.run(runs=study, output=tmp_path / "a.tex")["rows"]) == 30
    rwkvtrain.report.run(runs=study, output=tmp_path / "a.html")
    assert Page(tmp_path / "a.html").tags.count("svg") == 1
    recorded(study / "other", (1, {"loss": 1.0}))
    assert groups.swept_setting(groups.by_seed(history.read_all([str(study)]))) is None
    assert "write a table" in refused(capsys, "report", study, "--output", tmp_path / "a.png")


def test_unlike_losses_get_a_caution_and_bits_per_byte(study, tmp_path, capsys):
    words = ["report", study, "--output", tmp_path / "a.md"]
    assert "compare only" not in command(capsys, *words)[1]
    scores = {"valid_loss": 1.0, "valid_bits_per_byte": 1.4427}
    recorded(study / "other", (1, {"loss": 1.0}), (1, scores), tokenizer="world")
    said = command(capsys, *words)[1]
    for part in ("compare only", "Valid. bits/byte", "1.4427"):
        assert part in said


@pytest.mark.parametrize("same_tokens", [True, False])
def test_the_caution_goes_by_the_tokens_and_not_by_the_flags(study, same_tokens):
    first, second = groups.by_seed(history.read_all([str(study)]))[:2]
    first.runs[0].fingerprints["data_file"] = "a"
    second.runs[0].fingerprints["data_file"] = "a" if same_tokens else "b"
    if same_tokens:
        second.runs[0].settings["tokenizer"] = "bytes"
    assert groups.may_differ_in_unit([first, second]) != same_tokens


def test_a_number_that_only_follows_another_choice_is_no_sweep(tmp_path):
    def swept(*choices):
        for index, (optimizer, rate) in enumerate(choices):
            recorded(tmp_path / f"{index}", (1, {"loss": 1.0}), optimizer=optimizer, lr_init=rate)
        return groups.swept_setting(groups.by_seed(history.read_all([str(tmp_path)])))

    assert swept(("adamw", 0.1), ("muon", 0.2)) is None
    recorded(tmp_path / "more", (1, {"loss": 1.0}), optimizer="muon", lr_init=0.3)
    assert swept() == "lr_init"


def test_names_stay_text_in_markdown(tmp_path):
    markdown = pytest.importorskip("markdown_it").MarkdownIt().enable("table")
    rwkvtrain.report.run(
        runs=recorded(tmp_path / AWKWARD, (1, {"loss": 1.0})), output=tmp_path / "a.md"
    )
    (tmp_path / "a.html").write_text(markdown.render((tmp_path / "a.md").read_text()))
    assert AWKWARD in Page(tmp_path / "a.html").text.splitlines()


def test_names_stay_text_in_latex(tmp_path):
    runs = [recorded(tmp_path / name, (1, {"loss": 1.0})) for name in ("a", AWKWARD)]
    rwkvtrain.report.run(runs=runs, output=tmp_path / "table.tex")
    escaped = r"{[}a{]}\_b\textbar{}c\&d\%e\#f\$g\{h\}\textasciitilde{}\textasciicircum{}"
    assert (
        escaped + r"\textbackslash{}x\textless{}b\textgreater{}{*}-{}- &"
        in (tmp_path / "table.tex").read_text()
    )
    if shutil.which("pdflatex"):
        paper = r"\documentclass{article}\begin{document}\input{table}\end{document}"
        assert execute(["pdflatex", "-halt-on-error", paper], cwd=tmp_path).returncode == 0


def test_a_preference_run_has_rewards_and_no_perplexity(tmp_path):
    sides = {"reward_accuracy": 0.75, "reward_margin": 0.5, "chosen_logp": -9, "rejected_logp": -12}
    scores = {"valid_loss": 0.5} | {f"valid_{key}": value for key, value in sides.items()}
    run = recorded(tmp_path / "dpo", (1, {"loss": 0.6} | sides), (1, scores))
    rwkvtrain.report.run(runs=run, output=tmp_path / "a.html")
    text = Page(tmp_path / "a.html").text
    for part in ("Reward accuracy after", "0.7500", "Validation rejected log-prob"):
        assert part in text
    assert "Perplexity" not in text
