"""Show hardware, versions and each backend's self-check, with the cure for what is wrong."""

import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from rwkvtrain import __version__
from rwkvtrain.base import files
from rwkvtrain.base.errors import UserError
from rwkvtrain.config import cli
from rwkvtrain.config.settings import Settings

_PACKAGES: tuple[str, ...] = (
    "torch",
    "accelerate",
    "deepspeed",
    "transformers",
    "peft",
    "bitsandbytes",
)
_PACKAGES += ("ninja", "wandb", "cuda-bindings")
_TESTED_VERSIONS = (
    "For the tested versions, run in rwkvtrain's folder: pip install --constraint constraints.txt ."
)


def diagnose(settings: Settings) -> dict[str, Any]:
    import torch

    from rwkvtrain.base import hardware
    from rwkvtrain.tools.doctor import private_parts

    problems = []
    device, precision = torch.device("cpu"), None
    try:
        if not torch.cuda.is_available() and (unused := hardware.unused_gpu_problem()):
            raise UserError(unused)
        device = hardware.choose_device(settings.device)
        precision = hardware.choose_precision(settings.precision, hardware.capability(device))
    except UserError as error:
        problems.append(str(error))
    backends = {
        name: _check_backend(name, settings, device) for name in ("cuda", "cpu", "reference")
    }
    problems += [
        f"The {name} backend: {found['detail']}."
        for name, found in backends.items()
        if found["status"] == "failed"
    ]
    if sys.platform == "linux" and (failure := _deepspeed_failure()):
        problems.append(f"DeepSpeed does not import ({failure}). {_TESTED_VERSIONS}")
    problems += [
        f"{part.library} {_version(part.library)} has no {part.name} where we patch or call it, "
        f"so {part.without_it}. {_TESTED_VERSIONS}"
        for part in private_parts.missing()
    ]
    found = {"cache": str(files.cache_home()), "backends": backends, "problems": problems}
    return {"ok": not problems} | survey(device, precision) | found


def survey(device: Any, precision: str | None) -> dict[str, Any]:
    """Hardware and versions."""
    import torch

    from rwkvtrain.base import hardware

    versions = {"rwkvtrain": __version__, "python": platform.python_version()}
    versions |= {name: _version(name) for name in _PACKAGES}
    return {
        "hardware": {
            "system": platform.platform(),
            "cpu": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
            "threads": torch.get_num_threads(),
            "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
            "gpus": hardware.installed_gpus(),
            "device": hardware.describe(device),
            "precision": precision,
        },
        "versions": versions | {"torch CUDA": torch.version.cuda or "none"},
    }


def _check_backend(name: str, settings: Settings, device: Any) -> dict[str, str]:
    import torch

    from rwkvtrain.base import hardware
    from rwkvtrain.ops import choice
    from rwkvtrain.ops.backend import BackendError

    if name == "cuda" and device.type != "cuda":
        return {"status": "absent", "detail": "no GPU is in use"}
    target_device = device if name == "cuda" else torch.device("cpu")
    try:
        backend = choice.build_backend(name, settings.t_max, target_device)
        errors = {
            p: choice.self_check(backend, target_device, t, 64) for p, t in hardware.DTYPES.items()
        }
    except BackendError as error:
        return {"status": "failed", "detail": str(error)}
    found = ", ".join(f"{precision} {error:.0e}" for precision, error in errors.items())
    return {"status": "ok", "detail": f"{backend.description}; error against float64: {found}"}


def _deepspeed_failure() -> str | None:
    trial = subprocess.run(
        [sys.executable, "-c", "import deepspeed"], capture_output=True, text=True
    )
    return (trial.stderr.strip().splitlines() or ["it crashed"])[-1] if trial.returncode else None


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe(report: dict[str, Any]) -> str:
    machine = report["hardware"]
    rows = [
        ("system", machine["system"]),
        ("CPU", f"{machine['cpu']}, {machine['memory_bytes'] / 2**30:.0f} GiB"),
        *(
            ("GPU", "{name}, {0}, driver {driver_version}".format(gpu["memory.total"], **gpu))
            for gpu in machine["gpus"]
        ),
        ("trains on", f"{machine['device']}, {machine['precision'] or 'see below'}"),
        *report["versions"].items(),
        ("cache", report["cache"]),
        *((f"{n} kernels", f"{b['status']}: {b['detail']}") for n, b in report["backends"].items()),
    ]
    verdict = [f"Problem: {problem}" for problem in report["problems"]] or ["No problems found."]
    return "\n".join([*(f"{name:19}{value}" for name, value in rows), "", *verdict])


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(lambda words: cli.report("doctor", words, diagnose, _describe), argv)


if __name__ == "__main__":
    sys.exit(main())
