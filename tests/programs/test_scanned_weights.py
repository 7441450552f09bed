"""A loop over layers reads each layer's weights where they lie in the stack."""

import functools

import jax
import pytest
from jax import lax
from support.inputs import abstract

import jax_gemm as jg
from benchmarks import gpt_oss, operands
from programs.buffers import Memory
from programs.deviceless import FUSES_SLICES, compile_for_h100
from programs.operations import OPERATIONS, N, operand_types

pytestmark = pytest.mark.xla_gpu

LAYERS = 3
TYPES = operand_types(N)
SLACK = 2**20  # bytes, for counters and routing


def scan(layer, x, stacks):
    return lax.scan(lambda x, weights: (layer(x, weights), None), x, stacks)[0]


def fori_loop(layer, x, stacks):
    return lax.fori_loop(0, LAYERS, lambda i, x: layer(x, jax.tree.map(lambda w: w[i], stacks)), x)


def unrolled(layer, x, stacks):
    for i in range(LAYERS):
        x = layer(x, {name: w[i] for name, w in stacks.items()})
    return x


def nbytes(a):
    return a.size * a.dtype.itemsize


@functools.cache
def one_layer_temporary_bytes(name):
    operation = OPERATIONS[name]
    layer = functools.partial(operation.function, jg.Config())
    return compile_for_h100(layer, *(TYPES[each] for each in operation.operands)).temporary_bytes


@pytest.mark.parametrize("loop", [scan, fori_loop, unrolled])
@pytest.mark.parametrize("name", ["gemm", "grouped", "fp8", "grouped_fp8", "moe", "moe_pair"])
def test_stacked_weights(name, loop):
    operation = OPERATIONS[name]
    (carried,) = operation.overwrites
    others = {each: TYPES[each] for each in operation.operands if each != carried}
    weights = {each: others.pop(each) for each in list(others) if each.startswith("w")}
    stacks = {each: abstract(LAYERS, *w.shape, dtype=w.dtype) for each, w in weights.items()}

    def program(others, x, stacks):
        def layer(x, weights):
            return operation.function(jg.Config(), **others, **weights, **{carried: x})[0]

        return loop(layer, x, stacks)

    x = TYPES[carried]
    compiled = compile_for_h100(program, others, x, stacks, donate_argnums=1)
    memory = Memory(compiled)
    assert memory.faults() == []

    # A result cannot take its operand's place, so a loop may copy x, once in its body.
    layers, copies_of_x = (LAYERS, 0) if loop is unrolled else (1, 1)
    weight_sizes = [nbytes(w) for w in weights.values()] * layers
    copied = sum(array.nbytes for array in memory.written_by_xla()) - copies_of_x * nbytes(x)
    if not FUSES_SLICES:
        assert copied <= sum(weight_sizes) + SLACK
        return
    assert copied <= SLACK
    sliced = [b.array.nbytes for call in memory.calls for b in call.operands if b.is_slice]
    assert sorted(sliced) == sorted(weight_sizes)
    # Beside one layer's temporaries there is its result and, if unrolled, the one before.
    extra = compiled.temporary_bytes - one_layer_temporary_bytes(name)
    assert extra <= min(layers, 2) * nbytes(x) + SLACK


@pytest.mark.skipif(not FUSES_SLICES, reason="this XLA copies every slice")
def test_gpt_oss_120b_decodes_with_no_copy_of_a_weight():
    build = functools.partial(gpt_oss.random_layers, layers=36, experts=128, hidden=2880)
    layers = jax.eval_shape(build, operands.NOISE)
    compiled = compile_for_h100(gpt_oss.decode, layers, abstract(1, 2880, dtype="float32"))
    assert sum(map(nbytes, jax.tree.leaves(layers))) < 62e9
    assert compiled.temporary_bytes < SLACK


@pytest.mark.skipif(not FUSES_SLICES, reason="this XLA copies every slice")
def test_stacked_weights_in_training():
    """The forward call has two results: the layer's, and the pre-activation."""

    def program(x, stack):
        layers = functools.partial(scan, lambda x, w: jg.gemm(x, w, glu=jg.swiglu), stacks=stack)
        return jax.vjp(layers, x)[1](x)

    memory = Memory(compile_for_h100(program, TYPES["x"], abstract(LAYERS, 2 * N, N)))
    assert memory.faults() == []
    assert [call.operands[1].is_slice for call in memory.calls] == [True, True]
