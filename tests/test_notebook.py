"""The example notebook, in a real kernel."""

import os
import re

import pytest

from tests.runs import ROOT, curve

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")


@pytest.mark.slow
def test_the_example_tunes_a_model_with_one_bar_and_charts_it(tmp_path):
    notebook = nbformat.read(ROOT / "examples/finetune.ipynb", as_version=4)
    client = nbclient.NotebookClient(notebook, timeout=600)
    client.execute(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]

    run = tmp_path / "runs/notebook"
    assert curve(run, "test_loss")[0] < curve(run, "test_loss_before")[0] - 0.1
    assert any("Test bits per byte" in o.get("data", {}).get("image/svg+xml", "") for o in outputs)
    streams = [output for output in outputs if output.output_type == "stream"]
    warnings = "".join(stream.text for stream in streams if stream.name == "stderr")
    assert all("tokens/s" in line for line in re.findall(r"(?i).*warning.*", warnings))  # if busy
    printed = "".join(stream.text for stream in streams)
    assert not re.search(r"^step .* left$", printed, re.MULTILINE)
    assert {*re.findall(r"100%\|█+\| (\d+/\d+) loss", printed)} == {"150/150", "80/80"}
