"""The search for miscompiled wgmmas reads a cubin as nvdisasm does, and refuses a planted one."""

import re
import struct
import sys

import pytest
from kernels.building import compile_source

from jax_gemm._src.jit import machine_code, nvrtc
from jax_gemm._src.jit.machine_code import Wgmma

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")

SOURCE = """
#include "abi.h"
#include "ptx/wgmma.cuh"
using namespace jax_gemm;
template <int kWidth, Type kElement>
__global__ void kernel(float* out, uint4 a, uint64_t b) {
  float d[kWidth / 2] = {};
  ptx::wgmma_fence();
  ptx::Wgmma<kWidth>::template issue<kElement, true, true>(d, b, b, false);
  ptx::Wgmma<kWidth>::template issue<kElement>(d, a, b);
  ptx::wgmma_commit(), ptx::wgmma_wait<0>();
  for (int i = 0; i < kWidth / 2; ++i) out[i] = d[i];
}
template __global__ void kernel<8, Type::kF16>(float*, uint4, uint64_t);
template __global__ void kernel<136, Type::kE4M3>(float*, uint4, uint64_t);
template __global__ void kernel<256, Type::kBF16>(float*, uint4, uint64_t);
"""


def test_it_agrees_with_nvdisasm():
    built = compile_source(SOURCE, "sm_90a")
    listed = re.findall(r"GMMA\.64x(\d+)x\S+ R(\d+), .*gdesc\S+, R(\w+)", built.listing())
    expected = [Wgmma(int(d), 255 if c == "Z" else int(c), int(n) // 2) for n, d, c in listed]
    assert {each.registers for each in expected} == {4, 68, 128}
    assert sorted(machine_code.wgmmas(built.cubin)) == sorted(expected)


@pytest.mark.parametrize(
    ("result", "accumulator", "is_wrong"),
    [(24, 24, False), (88, 24, False), (192, 255, False), (52, 24, True), (24, 84, True)],
)
def test_only_a_partial_overlap_is_wrong(result, accumulator, is_wrong):
    assert Wgmma(result, accumulator, 64).overwrites_its_input == is_wrong


def test_a_miscompiled_kernel_is_an_error(monkeypatch):
    read = nvrtc._read

    def with_shifted_results(*arguments):
        head, shifted = (struct.pack("<HB", 0x7DF0, register) for register in (24, 28))
        return read(*arguments).replace(head, shifted)

    monkeypatch.setattr(nvrtc, "_read", with_shifted_results)
    with pytest.raises(nvrtc.CompileError, match=r"miscompiled a kernel.*backend='mma'"):
        compile_source(SOURCE, "sm_90a")
