"""Compile CUDA sources to machine code with NVRTC, which needs neither a toolkit nor a GPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from rwkvtrain.base.errors import first_line
from rwkvtrain.ops.backend import BackendError
from rwkvtrain.ops.build import cached_build


@dataclass(frozen=True)
class Cubin:
    image: bytes
    log: str  # ptxas's account of registers, stack and spills


def version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise BackendError(
            f"NVRTC cannot be loaded ({first_line(error)}). Reinstall torch's CUDA build"
        ) from None
    return major, minor


def architectures() -> list[int]:
    version()
    return list(nvrtc.nvrtcGetSupportedArchs()[1])


def compile_cubin(name: str, sources: dict[str, str], defines: list[str], arch: int) -> Cubin:
    """Compile `sources[name]` for sm_ARCH; the other sources are its headers."""
    if arch not in architectures():
        major, minor = version()
        raise BackendError(
            f"NVRTC {major}.{minor} cannot compile for sm_{arch}. Install a torch build that "
            "supports this card; launch/setup.sh picks one"
        )
    options = [f"--gpu-architecture=sm_{arch}", "--std=c++17", "--ptxas-options=-v"]
    options += ["--device-as-default-execution-space", *defines]  # for lambdas
    if version() >= (12, 9):
        options.append("--no-cache")  # a hit in NVRTC's own cache would leave the log empty

    def build(folder: Path) -> None:
        cubin = _compile(name, sources, options)
        (folder / "kernel.cubin").write_bytes(cubin.image)
        (folder / "build.log").write_text(cubin.log, encoding="utf-8")

    folder = cached_build(f"{name}-sm_{arch}", (sources, options, version()), build)
    try:
        log = (folder / "build.log").read_text(encoding="utf-8")
        return Cubin((folder / "kernel.cubin").read_bytes(), log)
    except OSError as error:
        raise BackendError(f"cannot read the build ({error.strerror}). Delete {folder}") from None


def _compile(name: str, sources: dict[str, str], options: list[str]) -> Cubin:
    headers = {key.encode(): text.encode() for key, text in sources.items() if key != name}
    _, program = nvrtc.nvrtcCreateProgram(
        sources[name].encode(), name.encode(), len(headers), list(headers.values()), list(headers)
    )
    try:
        encoded = [option.encode() for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            cause = next((line for line in text.splitlines() if "error" in line), status.name)
            raise BackendError(f"NVRTC failed on {name}: {cause}. Reinstall torch's CUDA build")
        return Cubin(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get_data: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    get_data(program, buffer)
    return bytes(buffer)
