import re
import shutil
from html.parser import HTMLParser

import matplotlib.image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rwkvtrain.base.errors import UserError
from rwkvtrain.tools.report import charts, history
from tests.runs import command, curve, refused, train

HOSTILE = "_<b onclick=x>$\\frac$ & 模型"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data + "\n"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, text_file):
    home = tmp_path_factory.mktemp("report")
    train(home / "plain", text_file, valid_fraction=0.02, test_file=text_file, ctx_len=64)
    train(home / HOSTILE, text_file, model_type="SpikeGPT", doc_separator="<script>")
    return home / "plain", home / HOSTILE


@pytest.mark.slow
def test_a_page_compares_runs_needs_nothing_else_and_keeps_text_as_text(runs, tmp_path, capsys):
    assert command(capsys, "report", *runs, "--output", tmp_path / "new/a.html")[0] == 0
    page = Page(tmp_path / "new/a.html")
    assert page.tags.count("svg") == 5
    assert not {"script", "b", "img"} & set(page.tags)
    assert all(link.startswith(("#", "data:")) for link in page.links)
    for text in (HOSTILE, "<script>", *charts.TITLES.values()):
        assert text in page.text
    assert f"{curve(runs[0], 'test_loss')[0]:.4f}" in page.text
    differing = re.search("Settings that differ(.*)All settings", page.text, re.DOTALL)[1]
    assert "--model_type" in differing
    assert "--n_layer" not in differing


def test_a_png_has_each_run_s_colour(runs, tmp_path, capsys):
    assert command(capsys, "report", "--output", tmp_path / "a.PNG", *runs)[0] == 0
    pixels = matplotlib.image.imread(tmp_path / "a.PNG", "png")[:300, :, :3]
    for index in range(2):
        assert (abs(pixels - matplotlib.colors.to_rgb(charts.colour(index))).sum(2) < 0.02).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["report.html", "report.png"])
def test_only_a_report_is_overwritten(runs, tmp_path, capsys, name):
    for _ in range(2):
        assert command(capsys, "report", runs[1], "--output", tmp_path / name)[0] == 0
    (tmp_path / name).write_text("mine")
    assert "is no report" in refused(capsys, "report", runs[1], "--output", tmp_path / name)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_record_that_was_saved_again_or_is_being_written(runs, tmp_path, encoding):
    text = (runs[0] / "metrics.jsonl").read_text().replace("\n", "\r\n\r\n") + '{"step": 9, "tok'
    (tmp_path / "metrics.jsonl").write_bytes(text.encode(encoding))
    (run,) = history.read_all([str(tmp_path)])
    assert run.values("loss").tolist() == curve(runs[0])


@given(st.lists(st.sampled_from(["{", "}", '"step":', '"tokens":', "1", "NaN", ",", "\n", "[]"])))
def test_any_record_is_read_or_refused(tmp_path, pieces):
    (tmp_path / "metrics.jsonl").write_text("".join(pieces))
    try:
        assert len(history.read_all([str(tmp_path)])[0].values("step"))
    except UserError as error:
        assert "no step yet" in str(error)


def test_runs_of_one_name_are_told_apart(runs, tmp_path):
    copies = [str(shutil.copytree(runs[0], tmp_path / name / "out")) for name in "ab"]
    assert [run.name for run in history.read_all(copies)] == ["a/out", "b/out"]


def test_mistakes(runs, tmp_path, capsys):
    assert "No run is named" in refused(capsys, "report")
    assert "no metrics.jsonl" in refused(capsys, "report", tmp_path)
    assert ".html or .png" in refused(capsys, "report", runs[0], "--output", "a.pdf")
    assert "unknown flag" in refused(capsys, "report", runs[0], "--outptu", "a.png")
