"""`moe` on quantised weights that are sharded over an explicit mesh."""

import functools

import jax
import pytest
from moe import layers, layouts
from moe.layouts import BOTH, EXPERTS, FEW, MODEL, ROWS, experts, tokens, width
from support.meshes import cpu_mesh, placed
from support.running import cuda_target

import jax_gemm as jg
from quantized.weights import FORMATS, weight

long = functools.partial(pytest.param, marks=pytest.mark.long)

H, WIDTH = 128, 256
SPECS = {
    "tokens to experts and width": tokens(BOTH) | width(MODEL, ROWS),
    "FSDP": tokens(BOTH) | layouts.weights_along_h(MODEL),
}


def inputs(name, count=FEW, hidden=H):
    return layouts.inputs((count,), size=WIDTH, hidden=hidden) | {
        "w_gate_up": tuple(weight((EXPERTS, WIDTH, hidden), name, seed) for seed in (1, 2)),
        "w_down": weight((EXPERTS, hidden, WIDTH), name),
    }


def on_a_device(arrays, specs, **keywords):
    """The shapes of x and w in the second GEMM, and why devices repeat work."""
    with jax.set_mesh(mesh := cpu_mesh()), cuda_target():
        records = jg.explain(lambda own: jg.moe(**own, **keywords))(placed(mesh, arrays, specs))
    down = [record for record in records if "gemm" in record.operation][-1]
    shapes = [text[text.index("[") + 1 : text.index("]")] for text in down.shapes[:2]]
    return [tuple(map(int, text.split(","))) for text in shapes], records[0].repeated_work


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (name, layout) if name == "nvfp4" and layout != "FSDP" else long(name, layout)
        for name in FORMATS
        for layout in SPECS
    ],
)
def test_weight_only(name, layout):
    layouts.check(inputs(name, hidden=2 * H), SPECS[layout], fp8=False)


@pytest.mark.parametrize("name", ["fp8", "fp8 per channel", "fp8 per tensor"])
@pytest.mark.long
def test_in_fp8(name):
    layouts.check(inputs(name), SPECS["tokens to experts and width"], bound=layers.FROM_FP8)


@pytest.mark.parametrize("name", FORMATS)
def test_the_experts_and_the_width_stay_sharded(name):
    shapes, repeated_work = on_a_device(inputs(name), SPECS["tokens to experts and width"])
    assert shapes == [(FEW * layouts.TOP_K, WIDTH // 2), (EXPERTS // 4, H, WIDTH // 2)]
    assert repeated_work is None


@pytest.mark.parametrize(("name", "experts_on_a_device"), [("fp8", 1), ("mxfp4", EXPERTS)])
def test_a_weight_counts_as_the_bytes_that_it_is_stored_in(name, experts_on_a_device):
    shapes, _ = on_a_device(inputs(name, 768), tokens(BOTH) | experts(BOTH))
    assert shapes[1][0] == experts_on_a_device


@pytest.mark.parametrize(("fp8", "size"), [(None, WIDTH), (False, WIDTH // 4)])
def test_a_shard_of_the_width_holds_whole_blocks_of_the_hidden_value_in_fp8(fp8, size):
    shapes, repeated_work = on_a_device(inputs("fp8 per channel"), width(ROWS), fp8=fp8)
    assert shapes[1][-1] == size
    assert ("whole scale blocks" in (repeated_work or "")) == (size == WIDTH)
