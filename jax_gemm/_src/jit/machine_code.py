"""Finds a known miscompilation in a Hopper cubin.

When ptxas 13.0 serialises a kernel's wgmmas, it may give one a result that partly overlaps its
accumulator. The instruction then overwrites registers that it has yet to read.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

# HGMMA and QGMMA, with A in shared memory or in registers.
_WGMMA_OPCODES = (0x9F0, 0xDF0, 0x9F3, 0xDF3)
_ZERO_REGISTER = 255
_SHF_EXECINSTR = 4


class Wgmma(NamedTuple):
    """Its result and its accumulator are each `registers` registers, from these onward."""

    result: int
    accumulator: int
    registers: int

    @property
    def overwrites_its_input(self) -> bool:
        shift = abs(self.result - self.accumulator)
        return self.accumulator != _ZERO_REGISTER and 0 < shift < self.registers


def wgmmas(cubin: bytes) -> Iterator[Wgmma]:
    """Those of a cubin for sm_90a, whose accumulators must be float32."""
    for code in _code_sections(cubin):
        for low, high in struct.iter_unpack("<QQ", code):
            if low & 0xFFF in _WGMMA_OPCODES:
                yield Wgmma(low >> 16 & 0xFF, high & 0xFF, 4 * ((low >> 53 & 0x1F) + 1))


def _code_sections(elf: bytes) -> Iterator[bytes]:
    table, entry_bytes, count = struct.unpack_from("<40xQ10xHH", elf)
    for index in range(count):
        flags, start, size = struct.unpack_from("<8xQ8xQQ", elf, table + index * entry_bytes)
        if flags & _SHF_EXECINSTR:
            yield elf[start : start + size]
