"""Each kind of kernel compiles for each GPU that it serves, into the instructions meant."""

import functools
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from support.inputs import abstract_fp8, block_scaled, normal

import jax_gemm as jg
from jax_gemm._src.api.weights import as_operand
from jax_gemm._src.backends import cuda
from kernels.building import build
from kernels.families import FAMILIES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")

# sm_86 has the instructions of sm_80 and the shared memory of sm_89.
ARCHITECTURES = ("sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120")
LIKE_SM_100 = ("sm_103a", "sm_110a")


def builds():
    """Each family for the oldest GPU that it serves. Every other family takes the rest in turn."""
    for number, (name, family) in enumerate(FAMILIES.items()):
        served = [arch for arch in ARCHITECTURES + LIKE_SM_100 if family.serves(arch)]
        always = {served[0], None if number % 2 else ARCHITECTURES[1 + number // 2 % 4]}
        for arch in served:
            yield pytest.param(name, arch, marks=[pytest.mark.long] * (arch not in always))


@pytest.mark.parametrize(("name", "arch"), list(builds()))
def test_gemm(name, arch):
    family = FAMILIES[name]
    job = family.make_job()
    with family.planned():
        kernel = build(arch, functools.partial(job.function, family.config), *job.arguments)
    kernel.assert_keeps_to_registers()
    assert kernel.pdl or not family.config.pdl
    kernel.assert_waits_before_global_memory()

    if family.config.backend == "sm90":
        unscaled = "HMMA" if name in ("sm90-int4-decode", "sm90-mxfp4-few-rows") else "HGMMA"
        expected = {"QGMMA" if family.needs_fp8 else unscaled, "UTMALDG"}
    else:
        # Elsewhere FP8 mma.sync becomes conversions and 16-bit MMAs.
        has_fp8_mma = family.needs_fp8 and arch in ("sm_89", "sm_120")
        expected = {"QMMA" if has_fp8_mma else "HMMA", "LDGSTS"}
    assert expected <= kernel.instructions()


def test_a_lone_fp8_partials_wgmmas_do_not_wait_for_its_scales():
    gemm = functools.partial(jg.fp8_gemm, config=jg.Config(tile=(128, 128, 128), swap_ab=False))
    operands = abstract_fp8(257, 8192, rows=1), abstract_fp8(5120, 8192, rows=128)
    _, *between, _ = build("sm_90a", gemm, *operands).listing().split("QGMMA")
    assert len(between) == 3
    assert not any("FMUL" in text for text in between)


@pytest.mark.parametrize("arch", ARCHITECTURES[1:])
@pytest.mark.parametrize(("dtype", "block"), [(jnp.bfloat16, (1, 128)), (np.float32, (128, 128))])
def test_quantize(arch, dtype, block):
    kernel = build(
        arch, lambda a: cuda.quantize(a, block, transposes=True), normal((16, 256), dtype)
    )
    kernel.assert_keeps_to_registers()
    kernel.assert_waits_before_global_memory()


@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, None])
def test_quantize_columns(arch, dtype):
    a = as_operand("a", normal((8, 256), dtype) if dtype else block_scaled((8, 256), (1, 64)))
    function, a = (cuda.quantize_both_ways, a.values) if dtype else (cuda.quantize_columns, a)
    build(arch, function, a, np.zeros(128, np.int32), None).assert_keeps_to_registers()


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_route_and_combine(arch):
    ids = np.zeros((8, 2), np.int32)
    for kernel in (
        *(build(arch, lambda ids: cuda.route(ids, 4), ids.repeat(n, 0)) for n in (1, 4096)),
        build(arch, lambda y, rows: cuda.combine(y, rows, None, y.dtype), normal((16, 64)), ids),
    ):
        kernel.assert_keeps_to_registers()
        kernel.assert_waits_before_global_memory()
