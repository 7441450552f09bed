"""Builds the kernels that a function would run, for any GPU and without one, and reads them."""

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import jax

from jax_gemm._src.backends.cuda import extension
from jax_gemm._src.core import target
from jax_gemm._src.jit import cache, nvrtc
from kernels import sass

# Spells out the flag that the launcher reads, in the name of a symbol.
_PDL_PROBE = """
template <bool> __device__ int pdl_probe;
template __device__ int pdl_probe<jax_gemm::Kernel::kSignature.pdl>;
"""


class Built(NamedTuple):
    cubin: bytes
    log: str
    pdl: bool = False

    def assert_keeps_to_registers(self):
        if nvrtc.version() < (13, 0):
            return  # Register budgets are tuned on CUDA 13. Under CUDA 12 a kernel need only build.
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", self.log)) == {"0"}, self.log
        # ptxas says so when it makes each wgmma wait for the last.
        assert "Performance Loss" not in self.log and "warning" not in self.log, self.log

    def assert_waits_before_global_memory(self):
        """Under PDL the previous kernel may still be running, and ptxas may move a load up."""
        if self.pdl:
            early = sass.early_accesses(self.listing())
            assert not any(early.values()), f"before the dependency wait: {early}"

    def listing(self):
        return _disassemble(self.cubin)

    def instructions(self):
        return set(re.findall(r"\*/\s+(?:@!?\w+ )?([A-Z]\w+(?:\.2CTA)?)", self.listing()))


def build(arch, function, *arguments):
    """The one GEMM in `function`, or its one kernel. It asserts in C++ that its smem fits."""
    built, gemms = [], []

    def compile_checked(text, arch, headers, options):
        limit = target.named(arch).shared_bytes
        text += f"static_assert(jax_gemm::Kernel::kSignature.smem_bytes <= {limit});"
        cubin, log = nvrtc.compile(text + _PDL_PROBE, arch, headers, options)
        (flag,) = set(re.findall(rb"pdl_probeILb([01])E", cubin))
        (gemms if "/gemm.cuh" in text else built).append(Built(cubin, log, pdl=flag == b"1"))
        return cubin

    with (
        mock.patch.dict(os.environ, JAX_GEMM_TARGET=arch, JAX_GEMM_WATCHDOG=""),
        mock.patch.object(cache, "cubin", compile_checked),
    ):
        jax.jit(lambda *a: function(*a)).trace(*arguments).lower(lowering_platforms=("cuda",))
    (kernel,) = gemms or built
    return kernel


def compile_source(text, arch):
    return Built(*nvrtc.compile(text, arch, extension.headers()))


@functools.lru_cache(1)
def _disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([_nvdisasm(), "--print-code", file.name], text=True)


def _nvdisasm():
    if found := shutil.which("nvdisasm"):
        return found
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    return next(file.locate() for file in files if file.name == "nvdisasm")
