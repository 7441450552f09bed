"""Each kind of `sm100` kernel compiles for a B200, into the instructions meant."""

import functools
import re
import sys

import jax
import pytest
from kernels.building import build

from blackwell.families import FAMILIES
from blackwell.faults import FAULTS
from blackwell.modelling import modelled_b200
from jax_gemm._src.backends.cuda import extension

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")


# One of each kind of GEMM, alone and in a pair. Disassembling costs as much as compiling.
INSTRUCTIONS = {
    "dense": {"UTCHMMA", "UTCBAR", "UTCATOMSWS", "UTMASTG"},
    "dense-pair": {"UTCHMMA.2CTA", "UTCBAR.2CTA", "UTCATOMSWS.2CTA"},
    "fp8-64": {"UTCQMMA", "UTCBAR", "UTCATOMSWS"},
    "fp8": {"UTCQMMA.2CTA", "UTCBAR.2CTA", "UTCATOMSWS.2CTA"},
}
# The MMA's form is in its suffix and its first operand, which is A.
FORMS = {
    "dense": {"UTCHMMA gdesc"},
    "ws-64-swapped": {"UTCHMMA.WS gdesc"},
    "ws-32-fp8": {"UTCQMMA.WS gdesc"},
    "int4": {"STTM.16dp128bit.x2 tmem", "UTCHMMA tmem"},
}


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        pytest.param(name, arch, marks=[pytest.mark.long] * (arch != "sm_100a"))
        for name in FAMILIES
        for arch in ("sm_100a", "sm_103a", "sm_110a")
    ],
)
def test_gemm(name, arch):
    """The source asserts that it fits tensor memory, and `build` that it fits shared memory."""
    family = FAMILIES[name]
    job = family.make_job()
    kernel = build(arch, functools.partial(job.function, family.config), *job.arguments)
    kernel.assert_keeps_to_registers()
    kernel.assert_waits_before_global_memory()
    # With fewer to start with, the readers would wait for ever for those they are promised.
    assert f"Used {128 if 'gather' in name else 168} registers" in kernel.log
    if name in INSTRUCTIONS:
        assert INSTRUCTIONS[name] | {"LDTM", "UTMALDG"} <= kernel.instructions()
    if name in FORMS:
        assert set(re.findall(r"(?:UTC.MMA|STTM)\S* \w+", kernel.listing())) == FORMS[name]


def test_every_fault_has_its_place():
    """So that a change to the kernels shows up here, before anyone has an H100."""
    for fault in FAULTS.values():
        fault.plant(extension.headers())


@pytest.mark.parametrize("name", ["dense-pair", "int4"])
def test_the_model_compiles(name):
    family = FAMILIES[name]
    job = family.make_job()
    with modelled_b200() as modelled:
        traced = jax.jit(functools.partial(job.function, family.config)).trace(*job.arguments)
        traced.lower(lowering_platforms=("cuda",))
    assert len(modelled) == 1
