"""Every use of JAX's private or unstable interfaces. CI runs them on each supported release."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import inspect
import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax._src import core, source_info_util
from jax._src.interpreters import mlir as private_mlir
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.extend.mlir import ir
from jax.interpreters import mlir, partial_eval

# JAX's own messages and profiles, too, then name the user's line rather than one of ours.
source_info_util.register_exclusion(f"{Path(__file__).parents[1]}/")

_draft_rule = contextvars.ContextVar[Callable[..., Any] | None]("draft_rule", default=None)


class CallSite(NamedTuple):
    file: str
    line: int


def site_of(equation: JaxprEqn) -> CallSite | None:
    """The user's line that made `equation`. JAX records none if a call that holds it has one."""
    return _site(equation.source_info.traceback)


def call_site() -> CallSite:
    """The user's line that made the equation being lowered, or else the one that is running."""
    if site := _site(source_info_util.current().traceback):
        return site
    for frame in _frames():
        if frame.f_code.co_name == "jaxpr_subcomp" and "eqn" in frame.f_locals:
            site = site_of(frame.f_locals["eqn"])
        elif source_info_util.is_user_filename(frame.f_code.co_filename):
            site = CallSite(frame.f_code.co_filename, frame.f_lineno)
        if site:
            return site
    return CallSite("<unknown>", 0)


def _site(traceback: Any) -> CallSite | None:
    frame = source_info_util.user_frame(traceback)
    return CallSite(frame.file_name, frame.start_line) if frame else None


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def module_cache(ctx: Any, name: str) -> dict[Any, Any]:
    """A dict that lowering rules share for as long as one program is being lowered."""
    return ctx.module_context.cached_primitive_lowerings.setdefault(("jax_gemm", name), {})


def device_count(ctx: Any) -> int:
    """How many devices the program being lowered spans."""
    axes = ctx.module_context.axis_context
    return axes.mesh.size if isinstance(axes, mlir.SPMDAxisContext) else axes.num_devices


def is_mapped_over_mesh() -> bool:
    """Whether an enclosing `vmap` maps a sharded axis, and so hides a mesh axis from types."""
    return bool(core.get_axis_env().explicit_mesh_axis_names)


def program_being_lowered() -> Any | None:
    """The jaxpr of the whole program, which JAX does not give to a lowering rule."""
    return _lowering_arguments().get("jaxpr")


def lower_again() -> Any:
    """The whole program that is being lowered, as a new MLIR module."""
    lower, given = private_mlir.lower_jaxpr_to_module, _lowering_arguments()
    # JAX has used these up by now, and they have no bearing on shardings.
    given |= {"donated_args": [False] * len(given["in_avals"]), "input_output_aliases": None}
    return lower(**{name: given[name] for name in inspect.signature(lower).parameters}).module


def _lowering_arguments() -> dict[str, Any]:
    frames = (frame for frame in _frames() if frame.f_code.co_name == "lower_jaxpr_to_module")
    return next((dict(frame.f_locals) for frame in frames), {})


def is_exporting(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


@contextlib.contextmanager
def drafting(rule: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile `rule` lowers each `Operation`, and our other primitives lower as on a CPU."""
    token = _draft_rule.set(rule)
    try:
        yield
    finally:
        _draft_rule.reset(token)


def ir_types(ctx: Any) -> list[Any]:
    """The MLIR types of the results of the equation being lowered."""
    return [ir.RankedTensorType.get(a.shape, mlir.dtype_to_ir_type(a.dtype)) for a in ctx.avals_out]


def constrained_as_typed(ctx: Any, results: Sequence[Any]) -> list[Any]:
    """The lowered results of an equation, held to their shardings over explicit axes."""
    pairs = zip(results, ctx.avals_out, strict=True)
    return [private_mlir.lower_with_sharding_in_types(ctx, value, a) for value, a in pairs]


def equation_being_lowered(ctx: Any) -> JaxprEqn | None:
    """The equation of `ctx`, which JAX does not give to a lowering rule either."""
    frames = (frame for frame in _frames() if frame.f_code.co_name == "jaxpr_subcomp")
    equation = next((frame.f_locals.get("eqn") for frame in frames), None)
    return equation if equation and equation.primitive is ctx.primitive else None


def with_equations(jaxpr: Any, equations: list[JaxprEqn]) -> Any:
    """`jaxpr`, closed or not, with other equations over the same variables."""
    if isinstance(jaxpr, Jaxpr):
        return jaxpr.replace(eqns=equations)
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=equations))


def inner_jaxprs_on_cuda(equation: JaxprEqn) -> list[Any]:
    """Those that an equation holds, less other platforms' branches of `lax.platform_dependent`."""
    inner = list(jaxprs_in_params(equation.params))
    if platforms := equation.params.get("branches_platforms"):
        # The default branch has no platforms, and comes last.
        pairs = zip(inner, platforms, strict=True)
        return [jaxpr for jaxpr, own in pairs if own is None or {"cuda", "gpu"} & set(own)][:1]
    return inner


def without_dead_code(jaxpr: Any) -> tuple[Any, list[bool]]:
    """`jaxpr` less what its results do not need, and which of its arguments they do."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))


def pruned(program: Any) -> Any:
    """A closed jaxpr less what its results do not need. It takes the same arguments."""
    jaxpr, _ = partial_eval.dce_jaxpr(program.jaxpr, [True] * len(program.out_avals), True)
    return ClosedJaxpr(jaxpr, program.consts)


def inline(program: Any, *arguments: Array) -> list[Array]:
    """Binds the equations of a closed jaxpr as if the caller had written them."""
    return jax.core.eval_jaxpr(
        program.jaxpr, program.consts, *arguments, propagate_source_info=False
    )


def invariant(types: Sequence[Any]) -> list[Any]:
    """The types, varying over no manual mesh axis.

    Variance under shard_map is checked when a primitive is bound. Forgetting it in the lowering
    spares every constant and loop carry a pcast.
    """
    return [a.update(manual_axis_type=jax.sharding.ManualAxisType()) for a in types]


def lower_as(function: Callable[..., Sequence[Array]], ctx: Any, values: Sequence[Any]) -> Any:
    """Lowers the equation of `ctx` as a JAX function of its operands."""
    return mlir.lower_fun(function)(ctx.replace(avals_in=invariant(ctx.avals_in)), *values)


def register_lowerings(primitive: Primitive, default: Any, *, cuda: Any) -> None:
    """Rules that JAX does not cache, so that they see each call's own line and operands."""

    def lower(ctx: Any, *values: Any, **params: Any) -> Any:
        if draft := _draft_rule.get():
            return (draft if "operation" in params else default)(ctx, *values, **params)
        # JAX would do this itself, but fails on an uncached rule with several platforms.
        ctx = ctx.replace(avals_out=list(ctx.avals_out))
        rules, effects = {"cuda": cuda}, frozenset[Any]()
        return private_mlir.lower_per_platform(
            ctx, primitive.name, rules, default, effects, *values, **params
        )

    mlir.register_lowering(primitive, lower, cacheable=False)


def compile_when_eager(primitive: Primitive) -> None:
    """Makes an eager call compile the primitive alone, as JAX's own primitives do."""

    def bind(*operands: Array, params: tuple[tuple[str, Any], ...], site: CallSite) -> Any:
        return primitive.bind(*operands, **dict(params))

    bind.__name__ = primitive.name
    compiled = jax.jit(bind, static_argnames=("params", "site"))

    def run(*operands: Array, **params: Any) -> Any:
        # Each line is compiled by itself, so that each gets its own FallbackWarning.
        # On finding NaN, jit would run the primitive eagerly again, and so without end.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = compiled(*operands, params=tuple(params.items()), site=call_site())
        checks = ("nan", jax.debug_nans, jnp.isnan), ("inf", jax.debug_infs, jnp.isinf)
        for word, flag, test in checks:
            if flag.value and any(test(a).any() for a in jax.tree.leaves(results)):
                raise FloatingPointError(f"invalid value ({word}) encountered in {primitive.name}")
        return results

    primitive.def_impl(run)


def pickled_export(exported: jax.export.Exported) -> bytes:
    """For the same JAX in another process. `serialize` needs flatbuffers, which is optional."""
    return pickle.dumps(dataclasses.replace(exported, _get_vjp=None))


def unpickled_export(pickled: bytes) -> tuple[Callable[..., Any], Any]:
    """The function, and the types of its positional arguments."""
    exported = pickle.loads(pickled)
    leaves = (jax.ShapeDtypeStruct(a.shape, a.dtype) for a in exported.in_avals)
    return exported.call, exported.in_tree.unflatten(leaves)[0]
