"""Cards that are not here, as torch and nvidia-smi would describe them."""

import os

import pytest
import torch

from rwkvtrain import hardware
from rwkvtrain.errors import UserError
from tests.runs import ROOT, command, execute, json_of, refused, tiny_flags

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is here")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(output):
        (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{output}\\n'\n")
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


def test_a_v100_with_a_build_from_sm_75_stops_before_the_data(tmp_path, capsys, monkeypatch):
    card = {"is_available": True, "device_count": 1, "get_device_name": "Tesla V100"}
    card |= {"get_device_capability": (7, 0), "get_arch_list": ["sm_75", "sm_90", "compute_120"]}
    for name, value in card.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    message = refused(capsys, "finetune", *tiny_flags(tmp_path, "absent.txt"))
    assert "no code for the Tesla V100 (sm_70)" in message
    assert "torch==2.13.0 --index-url https://download.pytorch.org/whl/cu126" in message


@pytest.mark.parametrize(
    ("card", "expected"),
    [(None, "fp32"), ((6, 1), "fp32"), ((7, 0), "fp16"), ((7, 5), "fp16"), ((8, 0), "bf16")],
)
def test_auto_precision_goes_by_capability(monkeypatch, card, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    assert hardware.choose_precision("auto", card) == expected


def test_bf16_on_a_v100_is_explained():
    with pytest.raises(UserError, match=r"no bf16 hardware.*--precision fp16"):
        hardware.choose_precision("bf16", (7, 0))


@pytest.mark.parametrize(
    ("cards", "build"),
    [
        ("7.0, 580.65", "cu126"),
        ("9.0, 580.65\\n7.0, 580.65", "cu126"),
        ("8.0, 535.10", "cu126"),
        ("7.5, 580.65", "cu130"),
        ("12.0, 580.65", "cu130"),
    ],
)
def test_set_up_picks_the_torch_build(nvidia_smi, cards, build):
    nvidia_smi(cards)
    found = execute([ROOT / "launch/setup.sh", "--torch-build"], {"TORCH_BUILD": ""})
    assert found.stdout == f"{build}\n"


def test_doctor_checks_each_backend(capsys):
    report = json_of(capsys, "doctor")
    assert report["ok"]
    assert report["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert report["backends"]["cpu"]["status"] == "ok"
    assert report["backends"]["cuda"]["status"] == ("ok" if torch.cuda.is_available() else "absent")


@no_gpu
def test_doctor_gives_the_cures(nvidia_smi, capsys, monkeypatch):
    nvidia_smi("Tesla V100-SXM2-16GB, 7.0, 16384 MiB, 535.10")
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, out, _ = command(capsys, "doctor")
    assert status == 1
    for part in ("cannot use the Tesla V100", "whl/cu126", "Install g++"):
        assert part in out
