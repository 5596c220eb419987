"""Connect torch and rwkvtrain to the simulated card, as each of their modules is imported.

Every Python of the simulator's environment imports this at its start, through a .pth file.
"""

import ctypes
import importlib.abc
import importlib.machinery
import os
import sys
import sysconfig
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from tests import simulator

_CUDA_12_6_ONLY = ["sm_60", "sm_70"]


def _visible_cards() -> int:
    return 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else int(os.environ["SIMULATOR_CARDS"])


def _after_torch(torch: ModuleType) -> None:
    built_for = torch.cuda.get_arch_list
    torch.cuda.get_arch_list = lambda: built_for() and [*_CUDA_12_6_ONLY, *built_for()]
    torch.cuda._check_capability = torch.cuda._check_cubins = lambda: None
    torch.cuda._device_count_nvml = _visible_cards
    torch.backends.cudnn.enabled = False  # it has no stand-in
    if not simulator.computes_values():
        _call_all_weights_finite(torch)
    elif _visible_cards():
        from tests.simulator import values

        values.switch_on()


def _call_all_weights_finite(torch: ModuleType) -> None:
    """Each such check ends in `all()`, which would read as false."""
    real_all = torch.Tensor.all

    def all_true(tensor: Any, *dims: Any, **options: Any) -> Any:
        found = real_all(tensor, *dims, **options)
        return torch.tensor(True) if found.is_cuda and not found.ndim else found

    torch.Tensor.all = all_true


def _after_pathfinder(pathfinder: ModuleType) -> None:
    """torch has loaded the NVRTC of CUDA 13, which cannot compile for a V100."""
    load = pathfinder.load_nvidia_dynamic_lib

    def load_nvrtc_12(name: str) -> Any:
        if name != "nvrtc":
            return load(name)
        folder = Path(sysconfig.get_path("purelib"), "nvidia/cuda_nvrtc/lib")
        ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))
        return SimpleNamespace(_handle_uint=ctypes.CDLL(str(folder / "libnvrtc.so.12"))._handle)

    pathfinder.load_nvidia_dynamic_lib = load_nvrtc_12


def _after_cuda_backend(cuda: ModuleType) -> None:
    if simulator.computes_values():
        from tests.simulator import kernels

        kernels.give_twins_to(cuda.CudaBackend)


def _after_choice(choice: ModuleType) -> None:
    if not simulator.computes_values():
        choice.self_check = lambda *_: 0.0


_AFTER = {
    "torch": _after_torch,
    "cuda.pathfinder": _after_pathfinder,
    "rwkvtrain.ops.cuda": _after_cuda_backend,
    "rwkvtrain.ops.choice": _after_choice,
}


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _AFTER:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_connect(module: ModuleType) -> None:
            execute(module)
            _AFTER[name](module)

        spec.loader.exec_module = execute_and_connect
        return spec


if simulator.is_on():
    sys.meta_path.insert(0, _Finder())
