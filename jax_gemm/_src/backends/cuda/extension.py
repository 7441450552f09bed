"""The compiled extension: its handlers and its kernel sources."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jaxlib

from jax_gemm._src.jit import cache, source


def kernel_image(kernel: source.KernelSource, arch: str) -> dict[str, Any]:
    """A custom call's `kernel` attribute. This compiles the kernel, unless the cache has it."""
    entry = entry_point(kernel, arch)
    cubin = cache.cubin(kernel.text.replace(source.ENTRY, entry), arch, headers(), _options())
    return {"build": _handlers().BUILD, "name": entry, "cubin": cubin}


def entry_point(kernel: source.KernelSource, arch: str) -> str:
    """The kernel's name. Handlers tell kernels apart by that alone, so it ends in a digest."""
    recipe = "\n".join([kernel.text, arch, _headers_digest(), *_options()])
    return f"jax_gemm_{kernel.label}_{arch}_{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"


@functools.cache
def headers() -> Mapping[str, str]:
    """The kernel sources, by the name they are included under."""
    folder = Path(str(_handlers().__file__)).parent / "kernels"
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".cuh", ".h"))
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in paths}


@functools.cache
def register() -> None:
    """Makes the handlers known to XLA."""
    handlers = _handlers()
    # XLA would refuse newer handlers only as it starts, and then fail to start at all.
    if _jaxlib_ffi_version() < handlers.FFI_VERSION:
        raise RuntimeError(
            f"jax_gemm was built on the headers of a newer jaxlib than {jaxlib.__version__}. "
            "Upgrade JAX, or reinstall jax_gemm with pip's build isolation on."
        )
    for name, stages in handlers.TARGETS.items():
        jax.ffi.register_ffi_target(name, stages, platform="CUDA")


def targets() -> list[str]:
    """The names of the custom calls."""
    return list(_handlers().TARGETS)


def register_if_usable() -> None:
    """Lets an exported program run in a process that lowers nothing. Lowering reports a failure."""
    with contextlib.suppress(RuntimeError):
        register()


@functools.cache
def _handlers() -> ModuleType:
    try:
        return importlib.import_module("_jax_gemm.handlers")
    except ImportError as error:
        raise RuntimeError(
            f"jax_gemm's extension did not load ({error}). Install the package with pip, on Linux: "
            "a checkout alone runs on CPU and TPU only."
        ) from error


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


@functools.cache
def _headers_digest() -> str:
    return hashlib.sha256(repr(headers()).encode()).hexdigest()


def _options() -> list[str]:
    return ["-DJAX_GEMM_WATCHDOG"] if os.environ.get("JAX_GEMM_WATCHDOG") == "1" else []
