"""Reading a user's program, for `explain` and `tune`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import Literal
from jax.sharding import Sharding

from jax_gemm._src.core import jax_internals
from jax_gemm._src.ops.auto_mesh import AutoMesh
from jax_gemm._src.ops.expansion import Expander, Step


def steps_on_gpu(function: Callable[..., Any], args: Any, kwargs: Any) -> list[Step]:
    """What a GPU would run for `function(*args, **kwargs)`. This compiles nothing."""
    program, leaves = jax.make_jaxpr(function)(*args, **kwargs), jax.tree.leaves((args, kwargs))
    jaxpr, _ = jax_internals.without_dead_code(program.jaxpr)
    # Over Auto axes, the devices show only in the shardings of arguments and of jitted functions.
    given = [getattr(a, "sharding", None) for a in leaves]
    given += jax.tree.leaves([list(equation.params.values()) for equation in jaxpr.eqns])
    counts = [sharding.num_devices for sharding in given if isinstance(sharding, Sharding)]
    devices = max(1, jax.sharding.get_abstract_mesh().size, *counts)

    def lower() -> Any:
        traced = jax.jit(functools.partial(jax_internals.inline, program)).trace(*leaves)
        return traced.lower(lowering_platforms=("cuda",)).compiler_ir()

    return list(Expander(AutoMesh(devices, lower)).steps(jaxpr))


def value_numbers(steps: Iterable[Step]) -> Iterator[tuple[Step, int]]:
    """Each step with a number, which it shares with those that do the same to the same values."""
    numbers: dict[Any, int] = {}
    values: dict[Any, Any] = {}
    for step in steps:
        equation = step.equation
        inputs = [repr(v) if isinstance(v, Literal) else values.get(v, v) for v in equation.invars]
        key = (equation.primitive, *equation.params.items(), *inputs)
        number = numbers.setdefault(key, len(numbers))
        values.update((v, (number, i)) for i, v in enumerate(equation.outvars))
        # A jaxpr may be entered many times, each with other arguments.
        if step.starts_expansion and step.expansion:
            values.update(zip(step.expansion.program.jaxpr.invars, inputs, strict=True))
        for inner in jax_internals.inner_jaxprs_on_cuda(equation):
            is_call = equation.primitive.name in ("jit", "shard_map")
            arguments = inputs if is_call else [object() for _ in inner.invars]
            values.update(zip(inner.invars, arguments, strict=True))
        yield step, number
