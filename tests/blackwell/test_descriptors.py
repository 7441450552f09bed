"""Descriptors, and the layouts that the kernels and the model assume, against CUTLASS's headers."""

import importlib.metadata
import subprocess
from pathlib import Path

import pytest

from jax_gemm._src.backends.cuda import extension

HERE = Path(__file__).parent
# The wheels that CuTe needs on the host, each with a header that marks its include folder.
WHEELS = {
    "nvidia-cutlass": "cute/tensor.hpp",
    "nvidia-cuda-runtime": "cuda_runtime_api.h",
    "nvidia-cuda-crt": "crt/host_defines.h",
    "nvidia-cuda-cccl": "cuda/std/utility",
}


def include_folder(wheel, header):
    try:
        files = importlib.metadata.files(wheel)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {wheel}, from the test extra")
    path = next(str(file.locate()) for file in files if str(file).endswith(f"/{header}"))
    return path.removesuffix(header)


def test_our_bits_are_cutlasss(tmp_path):
    includes = [f"-isystem{include_folder(*item)}" for item in WHEELS.items()]
    for name, text in extension.headers().items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    program = tmp_path / "oracle"
    source = HERE / "cutlass_oracle.cc"
    subprocess.run(
        ["c++", "-std=c++20", f"-I{tmp_path}", *includes, source, "-o", program], check=True
    )

    lines = [line.split() for line in subprocess.check_output(program, text=True).splitlines()]
    assert {name for name, _, _ in lines} == {
        "instruction",
        "matrix",
        "element",
        "cell",
        "register",
        "operand",
        "fragment",
    }
    assert [(name, ours, theirs) for name, ours, theirs in lines if ours != theirs] == []
