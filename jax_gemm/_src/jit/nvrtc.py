"""CUDA C++ to cubin, by NVRTC. It needs no GPU, and loads only when first used."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax_gemm._src.jit import machine_code

_REMEDY = (
    "Install jax_gemm with the extra that matches your JAX, `cuda13` or `cuda12`; or run "
    "`pip install 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*'` "
    "(for CUDA 12: `pip install 'cuda-bindings==12.*' nvidia-cuda-nvrtc-cu12`)."
)

# The NVRTC wheel that goes with each major release of cuda-bindings.
_WHEELS = {"12": "nvidia-cuda-nvrtc-cu12", "13": "nvidia-cuda-nvrtc"}
_LIBRARIES = ("libnvrtc.so", "libnvrtc-builtins.so")

_loading = threading.Lock()


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # Warnings, and ptxas's report of registers and spills.


class CompileError(RuntimeError):
    """NVRTC refused a program, or compiled it wrongly. The message holds its log."""


def compile(
    source: str, arch: str, headers: Mapping[str, str], options: Sequence[str] = ()
) -> Compiled:
    """Compiles `source` for `arch` ("sm_90a"), with `headers` mapping include names to text.

    Calls from several threads run in parallel.
    """
    api = _bindings()
    arguments = [flag.encode() for flag in flags(arch, options)]
    if version() >= (12, 9):
        # NVRTC's own cache would duplicate ours, and starts the driver to find its folder.
        arguments.append(b"--no-cache")
    texts = [text.encode() for text in headers.values()]
    names = [name.encode() for name in headers]
    (program,) = _call(
        api.nvrtcCreateProgram, source.encode(), b"kernel.cu", len(names), texts, names
    )
    try:
        (status,) = api.nvrtcCompileProgram(program, len(arguments), arguments)
        log = _read(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != api.nvrtcResult.NVRTC_SUCCESS:
            major, minor = version()
            raise CompileError(
                f"NVRTC {major}.{minor} could not compile a kernel for {arch} ({status.name}):\n"
                f"{text}"
            )
        cubin = _read(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
    finally:
        api.nvrtcDestroyProgram(program)
    if arch == "sm_90a" and any(each.overwrites_its_input for each in machine_code.wgmmas(cubin)):
        raise CompileError(
            f"NVRTC {release()} miscompiled a kernel: a wgmma overwrites its own accumulator. "
            f"Give the call `Config(backend='mma')`, and please report this.\n{text}"
        )
    return Compiled(cubin, text)


def flags(arch: str, options: Sequence[str] = ()) -> list[str]:
    """Every flag that shapes the binary."""
    if not arch.startswith("sm_"):
        # A virtual architecture would give PTX, which an older driver cannot load.
        raise ValueError(f"arch must name a real architecture such as 'sm_90a', got {arch!r}")
    return [f"-arch={arch}", "-std=c++20", "-default-device", "--ptxas-options=-v", *options]


@functools.cache
def version() -> tuple[int, int]:
    """NVRTC's (major, minor) version."""
    major, minor = _call(_bindings().nvrtcVersion)
    return major, minor


@functools.cache
def release() -> str:
    """Names this NVRTC in cache keys.

    Loading the library costs far more than a cache hit, so the wheel's version stands in for it
    where there is one. That also tells patch releases apart.
    """
    wheel = _wheel()
    return wheel.version if wheel else "{}.{}".format(*version())


def _wheel() -> importlib.metadata.Distribution | None:
    try:
        major = importlib.metadata.version("cuda-bindings").partition(".")[0]
        return importlib.metadata.distribution(_WHEELS[major])
    except (importlib.metadata.PackageNotFoundError, KeyError):
        return None


@functools.cache
def _bindings() -> Any:
    with _loading:
        try:
            from cuda.bindings import nvrtc

            # The bindings take a library that is already loaded, or else the newest installed,
            # whose cubins a CUDA 12 driver could not run. And JAX's plugin loads NVRTC without
            # its builtins, which NVRTC 13.0 then cannot find.
            for file in ((wheel := _wheel()) and wheel.files) or ():
                if file.name.startswith(_LIBRARIES):
                    ctypes.CDLL(str(file.locate()))
            nvrtc.nvrtcVersion()  # The first call finds the library.
        except (ImportError, OSError, RuntimeError) as error:
            raise RuntimeError(
                f"jax_gemm compiles its kernels with NVRTC, which did not load ({error}). {_REMEDY}"
            ) from error
    return nvrtc


def _call(function: Any, *arguments: Any) -> list[Any]:
    """The results of an NVRTC function, with its leading status checked."""
    status, *results = function(*arguments)
    if status != _bindings().nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results


def _read(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    (size,) = _call(get_size, program)
    buffer = bytearray(size)
    _call(get_bytes, program, buffer)
    return bytes(buffer)
