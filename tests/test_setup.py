"""launch/setup.sh and gpu-check.sh, with the real pip and an index on loopback."""

import functools
import http.server
import os
import shutil
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from rwkvtrain.base.hardware import GPU_TORCH
from tests.data.helpers import written
from tests.runs import ROOT, execute

DEBIAN_12_PIP = "23.0.1"


def publish(folder, name, version, requires=(), source=""):
    """A wheel with a metadata file beside it, under the normalised name, as on torch's index."""
    stem, project = f"{name}-{version}", name.lower().replace("_", "-")
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    metadata += "".join(f"Requires-Dist: {other}\n" for other in requires)
    wheel = f"{stem}-py3-none-any.whl"
    written(folder, f"{project}/{wheel}.metadata", metadata)
    link = f'<a href="{wheel.replace("+", "%2B")}" data-dist-info-metadata="true">{wheel}</a>'
    written(folder, f"{project}/index.html", f"<!DOCTYPE html><html><body>{link}</body></html>")
    with zipfile.ZipFile(folder / project / wheel, "w") as archive:
        archive.writestr(f"{name.lower()}/__init__.py", source)
        archive.writestr(f"{stem}.dist-info/METADATA", metadata)
        tags = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        archive.writestr(f"{stem}.dist-info/WHEEL", tags)
        archive.writestr(f"{stem}.dist-info/RECORD", "")


@pytest.fixture
def index(tmp_path):
    """What a GPU's torch needs. Returns the environment that leads to it."""
    folder = tmp_path / "index/cu126"
    source = f"__version__ = '{GPU_TORCH}+cu126'\nclass version: cuda = '12.6'"
    publish(folder, "torch", f"{GPU_TORCH}+cu126", ["typing-extensions", "jinja2"], source)
    publish(folder, "typing_extensions", "99.0")
    publish(folder, "Jinja2", "99.0")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield {"TORCH_BUILD": "cu126", "TORCH_INDEX": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


@pytest.mark.slow
def test_a_retry_on_debian_12_installs_torch_and_a_failure_shows_its_cause(index, tmp_path):
    checkout, python = tmp_path / "checkout", tmp_path / "checkout/.venv/bin/python"
    shutil.copytree(ROOT / "launch", checkout / "launch")
    written(checkout, "pyproject.toml", "")
    written(checkout, "constraints.txt", "no such == line")  # which ends the script after torch
    execute([sys.executable, "-m", "venv", checkout / ".venv"], check=True)
    if execute([python, "-m", "pip", "install", f"pip=={DEBIAN_12_PIP}"]).returncode:
        pytest.skip(f"needs pip {DEBIAN_12_PIP} from PyPI")
    from_the_index = ["--index-url", f"{index['TORCH_INDEX']}/cu126", "--dry-run", "jinja2==99.0"]
    assert "inconsistent Name" in execute([python, "-m", "pip", "install", *from_the_index]).stdout

    ran = execute([checkout / "launch/setup.sh"], index)
    imported = execute([python, "-c", "import jinja2, torch; print(torch.__version__)"])
    assert imported.stdout == f"{GPU_TORCH}+cu126\n", ran.stderr
    assert ran.returncode == 1
    assert "Invalid requirement: 'no such == line'" in ran.stderr
    assert "install.log" in ran.stderr
    assert "Installing torch" not in execute([checkout / "launch/setup.sh"], index).stdout


def test_set_ups_that_start_together_install_once(tmp_path):
    shutil.copytree(ROOT / "launch", tmp_path / "launch")
    for name in ("pyproject.toml", "constraints.txt"):
        written(tmp_path, name, "")
    python = '#!/bin/sh\necho "$*" >>calls\nsleep 0.1\necho 2.13.0+cpu\n'
    for name in ("pip", "python"):
        written(tmp_path, f".venv/bin/{name}", python).chmod(0o755)
    with ThreadPoolExecutor() as pool:
        command = [tmp_path / "launch/setup.sh"]
        runs = [pool.submit(execute, command, {"TORCH_BUILD": "cpu"}) for _ in range(3)]
    assert [run.result().returncode for run in runs] == [0, 0, 0]
    assert (tmp_path / "calls").read_text().count("--editable") == 1


@pytest.mark.parametrize(("mode", "is_shared"), [("Default", True), ("Exclusive_Process", False)])
def test_the_gpu_check_puts_one_process_on_a_card_that_allows_one(mode, is_shared, tmp_path):
    tools = {"nvidia-smi": f"echo {mode}", "python": 'echo "alone=$GPU_IS_EXCLUSIVE $*"'}
    for name, script in tools.items():
        written(tmp_path, name, f"#!/bin/sh\n{script}\n").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": str(tmp_path / "python")}
    execute([ROOT / "launch/gpu-check.sh", report := tmp_path / "report.txt"], environment)
    tests = [line for line in report.read_text().splitlines() if "-m pytest" in line]
    assert {"--numprocesses" in line for line in tests} == {is_shared}
    assert {line.startswith("alone=1") for line in tests} == {not is_shared}


def test_the_gpu_check_names_no_folder_or_process_and_overwrites_nothing(tmp_path):
    home = tmp_path / "ada (lovelace)"
    places = ["$PWD/tests/a.py", "$HOME", "$HOME/lovelace/b.py:3", "../../lovelace/c.py"]
    places += ["Path('/scratch/lovelace/d.txt')", "[$(hostname):1]", "/tmp/pytest-of-$(id -un)"]
    tools = {
        "nvidia-smi": '[ $# = 0 ] && echo "lovelace.py 300MiB" || echo V100',
        "python": f'echo "{" ".join(places)} tests/gpu/e.py::f 9 tokens/s"',
    }
    for name, script in tools.items():
        written(tmp_path, name, f"#!/bin/sh\n{script}\n").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": str(tmp_path / "python")}
    words = [ROOT / "launch/gpu-check.sh", report := tmp_path / "report.txt"]
    assert execute(words, environment | {"HOME": str(home)}).returncode == 0
    text = report.read_text()
    assert "V100" in text
    shown = ".../a.py /... .../b.py:3 .../c.py Path('.../d.txt') [...:1] .../pytest-of-..."
    assert f"{shown} tests/gpu/e.py::f 9 tokens/s" in text
    assert "lovelace" not in text
    assert "exists already" in execute(words, environment).stderr
    assert report.read_text() == text
