"""All that is meant for others is searched for the folder in which the run's files lay."""

import base64
import io
import json
import shutil
import socket
import sys
import zipfile

import pytest
import torch

from rwkvtrain import export, finetune
from rwkvtrain.base.errors import UserError
from rwkvtrain.models.io import headers, tensor_files, weights
from tests import tiny_models
from tests.data.helpers import written
from tests.models.io.helpers import ON_A_BASE, logits_of, with_heads
from tests.models.io.test_official_rwkv7 import publish
from tests.runs import TINY, execute, json_of, tiny_flags, train

SECRET = "lovelace"
OUTPUTS = {
    "upstream": ["a.pth", "a.safetensors", "a", "a.gguf"],
    "official": ["a.pth", "a.safetensors", "a"],
    "llama": ["a.safetensors", "a"],
}
TRAIN_ON_A_SECRET_HOST = f"""
import socket, sys, rwkvtrain
socket.gethostname = lambda: "{SECRET}-laptop"
rwkvtrain.finetune.run(sys.argv[1:])
"""


def add_to(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def base_in(home, kind):
    """With the paths that transformers 4 left in the configs that it saved."""
    if kind == "upstream":
        return with_heads(home / "base.pth", heads=1)
    base = home / "base"
    if kind == "llama":
        tiny_models.write(base, "llama")
        add_to(base / "tokenizer_config.json", name_or_path=str(base), vocab_file=f"{base}/v.json")
    else:
        publish(base, with_heads(home / "upstream.pth", heads=1))
        written(base, "modeling_rwkv7.py", "from .configuration_rwkv7 import Config")
        written(base, "configuration_rwkv7.py", "")
    add_to(base / "config.json", _name_or_path=str(base))
    written(base, "upload.py", f"TOKEN = '{SECRET}'")
    return base


@pytest.fixture(scope="module")
def runs(tmp_path_factory, text_file):
    made = {}
    for kind in OUTPUTS:
        home = tmp_path_factory.mktemp(SECRET)
        data = written(home, f"{SECRET}-letters/1.txt", text_file.read_text()[:4000]).parent
        options = {"load_model": base_in(home, kind), "lora_rank": 2, "valid_fraction": 0.1}
        made[kind] = train(home / "run", data, **ON_A_BASE, **options).proj_dir
    return made


def contents_of(output):
    """Each file's name and bytes, and those of the files that are packed into it."""
    for path in filter(lambda path: path.is_file(), [output, *output.rglob("*")]):
        yield path.name, path.read_bytes()
        if path.suffix == ".safetensors":
            header = headers.read(path, tensor_files.read_with_metadata(path)[1])
            if header and header.files:
                archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(header.files)))
                yield from ((name, archive.read(name)) for name in archive.namelist())


def assert_names_no_folder(output):
    contents = list(contents_of(output))
    assert contents
    assert [name for name, content in contents if SECRET.encode() in content] == []


@pytest.mark.parametrize(
    ("kind", "name", "adapter"),
    [
        (kind, name, adapter)
        for kind, names in OUTPUTS.items()
        for name in names
        for adapter in ("merged", "apart")
        if (name, adapter) != ("a.gguf", "apart")
    ],
)
def test_no_export_names_a_folder(runs, tmp_path, kind, name, adapter):
    export.run(load_model=runs[kind], output=tmp_path / name, adapter=adapter)
    assert_names_no_folder(tmp_path / name)
    if adapter == "apart":
        assert torch.equal(logits_of(tmp_path / name), logits_of(runs[kind]))


def test_only_the_code_that_the_config_names_leaves_also_by_way_of_one_file(runs, tmp_path):
    export.run(load_model=runs["official"], output=tmp_path / "one.safetensors")
    for number, source in enumerate((runs["official"], tmp_path / "one.safetensors")):
        export.run(load_model=source, output=(folder := tmp_path / str(number)))
        code = {path.name for path in folder.glob("*.py")}
        assert code == {"modeling_rwkv7.py", "configuration_rwkv7.py"}
        assert_names_no_folder(folder)
        assert "fla" not in (folder / "README.md").read_text()


@pytest.mark.parametrize("name", ["lora", "lora.safetensors", "base.pth"])
def test_elsewhere_a_bare_name_counts_only_with_its_hash(runs, tmp_path, monkeypatch, name):
    base, adapter = runs["upstream"].parent / "base.pth", tmp_path / "got" / name
    export.run(load_model=runs["upstream"], output=adapter, adapter="apart")
    monkeypatch.setenv("RWKVTRAIN_CACHE", str(tmp_path / "another-machine"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"\./base\.pth is not here\. Pass --base_model"):
        weights.read_model(str(adapter))
    torch.save({key: 2 * x for key, x in torch.load(base).items()}, "base.pth")
    with pytest.raises(UserError, match=r"other weights than .*base\.pth\. Pass --base_model"):
        weights.read_model(str(adapter))
    assert weights.read_model(str(adapter), str(base)).base.paths == [base]
    shutil.copy(base, "base.pth")
    assert weights.read_model(str(adapter)).base.paths == [tmp_path / "base.pth"]


def test_an_adapter_that_holds_its_base_s_path_still_opens(runs, tmp_path, monkeypatch):
    base = runs["upstream"].parent / "base.pth"
    with monkeypatch.context() as as_before:
        as_before.setattr("rwkvtrain.base.sharing.model_reference", str)
        export.run(load_model=runs["upstream"], output=tmp_path / "old.pth", adapter="apart")
    monkeypatch.setenv("RWKVTRAIN_CACHE", str(tmp_path / "empty"))
    assert weights.read_model(str(tmp_path / "old.pth")).base.paths == [base]


def test_a_setting_that_a_resume_changed_names_no_folder(runs, tmp_path):
    final = shutil.copytree(runs["upstream"] / "final", tmp_path / "model")
    change = {"step": 2, "before": [f"/{SECRET}/a.txt"], "after": [f"/{SECRET}/b.txt"]}
    add_to(final / "provenance.json", changes=[change | {"name": "valid_file"}])
    export.run(load_model=final, output=tmp_path / "out")
    assert_names_no_folder(tmp_path / "out")
    assert "b.txt" in (tmp_path / "out/README.md").read_text()


def test_what_is_cached_of_private_files_is_private(runs, tmp_path, text_file, monkeypatch, capsys):
    one_file = tmp_path / "one.safetensors"
    export.run(load_model=runs["llama"], output=one_file)
    private = written(tmp_path, "private.txt", text_file.read_text()[:4000])
    for path in (one_file, private):
        path.chmod(0o600)
    monkeypatch.setenv("RWKVTRAIN_CACHE", str(cache := tmp_path / "cache"))
    weights.read_model(str(one_file))
    json_of(capsys, "prepare", "--data_file", private, "--tokenizer", "char")
    options = TINY | {"max_steps": 1, "kernel": "reference", "proj_dir": tmp_path / "run"}
    finetune.run(data=["A private note. " * 20], **options)
    for kind in ("unpacked", "tokens", "tokenizers", "hashes", "records"):
        made = [path for path in (cache / kind).rglob("*") if not path.name.startswith(".")]
        assert made
        assert [path for path in made if path.stat().st_mode & 0o077] == []


@pytest.mark.slow
def test_wandb_gets_no_folder_command_or_host(tmp_path, text_file):
    pytest.importorskip("wandb")
    home, text = tmp_path / SECRET, text_file.read_text()[:4000]
    letters = written(home, f"{SECRET}-letters/1.txt", text).parent
    other = written(home, "other.txt", text[::-1])
    execute(["git", "init", home], check=True)
    execute(["git", "remote", "add", "origin", home], cwd=home, check=True)
    options = {"load_model": base_in(home, "upstream"), "cache_dir": home / "cache"}
    flags = tiny_flags(home / "run", None, wandb="p", valid_fraction=0.1, **ON_A_BASE, **options)
    flags += ["--data_file", letters, other, "--data_weights", "1", "1"]
    script = written(home, "train.py", TRAIN_ON_A_SECRET_HOST)
    ran = execute([sys.executable, script, *flags], cwd=home)
    assert ran.returncode == 0, ran.stderr

    (folder,) = home.glob("run/wandb/offline-run-*")
    (log,) = folder.glob("*.wandb")
    sent = b"".join(content for x in (log, folder / "files") for _, content in contents_of(x))
    for shared in ("base.pth", "valid_loss/other.txt", "valid_loss/source-1"):
        assert shared.encode() in sent
    # A host as short as "vm" also turns up in wandb's random ids and checksums, so the real one is
    # sought as a whole string: in protobuf after its length, in JSON between quotes.
    host = socket.gethostname()
    for private in (SECRET, "--max_steps", sys.prefix, chr(len(host)) + host, f'"{host}"'):
        assert private.encode() not in sent
