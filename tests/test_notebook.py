"""The example notebook, in a real kernel."""

import os
import re

import pytest

from tests.runs import ROOT, curve

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

BARS = """
import sys, time
from rwkvtrain.base import console

with console.open_bar(sys.stdout, desc="Outer", total=2) as bar:
    with console.progress("Inner", 2) as advance:
        time.sleep(0.6)
        advance(1)
    bar.update(2)
"""


@pytest.mark.slow
def test_the_example_tunes_a_model_with_one_bar_and_charts_it(tmp_path):
    notebook = nbformat.read(ROOT / "examples/finetune.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(BARS))
    client = nbclient.NotebookClient(notebook, timeout=600)
    client.execute(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    *example, nested = (cell.get("outputs", []) for cell in notebook.cells)
    outputs = [output for cell in example for output in cell]

    run = tmp_path / "runs/notebook"
    assert curve(run, "test_loss")[0] < curve(run, "test_loss_before")[0] - 0.1
    assert any("Test bits per byte" in o.get("data", {}).get("image/svg+xml", "") for o in outputs)
    streams = [output for output in outputs if output.output_type == "stream"]
    warnings = "".join(stream.text for stream in streams if stream.name == "stderr")
    assert not re.sub(r"warning: This run makes \S+ tokens/s.*\n", "", warnings)  # on busy cores
    assert not re.search(r"[\r\x1b]| left$", "".join(s.text for s in streams), re.MULTILINE)
    bars = [o.data["text/plain"] for o in outputs if o.output_type == "display_data"]
    assert re.findall(r"100%\|█+\| (\d+/\d+) loss", "\n".join(bars)) == ["150/150", "80/80"]
    (outer,) = nested
    assert outer.data["text/plain"].startswith("Outer: 100%")
