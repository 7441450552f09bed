"""`explain`: what each of a program's operations would run on a GPU."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jax_gemm._src.api.programs import steps_on_gpu, value_numbers
from jax_gemm._src.backends.cuda import extension, padding
from jax_gemm._src.core.fallback import describe_array, fallback_p
from jax_gemm._src.ops.expansion import Step
from jax_gemm._src.ops.repeated_work import repeated_work_p

# The identities that carry a reason, and the field of a record that shows it.
_MARKS = {fallback_p: "fallback", repeated_work_p: "repeated_work"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """One operation of a program, on one device.

    Attributes:
        file, line: of the user's call. A backward operation has those of its forward one.
        operation: its name, such as "grouped_gemm" or "grouped_wgrad".
        shapes: of the arrays that it multiplies, or else of one that it reads, as in
            "bfloat16[64,512]".
        kernels: what it launches, under the names that a profiler shows.
        plan: the GEMM kernel's mainloop, tile and other choices.
        fallback: why it runs in XLA, or not as asked; None if it simply runs on its kernel.
        microseconds: the kernel's predicted time.
        copies: those made to pad an operand or to trim a result.
        repeated_work: why the operands' sharding makes devices repeat each other's work, and how to
            shard instead. It has a record of its own, ahead of those of the call's kernels.
    """

    file: str
    line: int
    operation: str
    shapes: tuple[str, ...]
    kernels: tuple[str, ...] = ()
    plan: str | None = None
    fallback: str | None = None
    microseconds: float | None = None
    copies: tuple[str, ...] = ()
    repeated_work: str | None = None


class Explanation(tuple[Record, ...]):
    """A program's records, in order. It prints as a table."""

    def __str__(self) -> str:
        rows = [("where", "operation", "shapes", "predicted", "runs as"), *map(_row, self)]
        widths = [max(len(row[column]) for row in rows) for column in range(4)]
        layout = "{:<%d}  {:<%d}  {:<%d}  {:>%d}  {}" % tuple(widths)  # noqa: UP031
        return "\n".join(layout.format(*row) for row in rows)

    __repr__ = __str__


def explain(function: Callable[..., Any]) -> Callable[..., Explanation]:
    """Wraps `function` to list the library's operations in it, backward ones included.

    Nothing is run or compiled, so the arguments may be `ShapeDtypeStruct`s, and no GPU is needed
    if `JAX_GEMM_TARGET` is set. An operation in a loop's body is listed once.

    Example:
        >>> print(jg.explain(jax.grad(lambda x: jg.gemm(x, w).sum()))(x))
    """

    @functools.wraps(function, updated=())
    def explained(*args: Any, **kwargs: Any) -> Explanation:
        return Explanation(_records(steps_on_gpu(function, args, kwargs)))

    return explained


def _records(steps: Iterable[Step]) -> list[Record]:
    records: list[Record] = []
    pads: list[str] = []
    for step in _without_merged_passes(steps):
        equation = step.equation
        if step.launch:
            records.append(_launch_record(step, tuple(pads)))
            pads = []
        elif step.starts_expansion and (choice := step.expansion and step.expansion.choice):
            if not choice.uses_kernels:
                records.append(_record(step, fallback=choice.remark))
        elif field := _MARKS.get(equation.primitive):
            name, shape = equation.params["name"], describe_array(equation.invars[0].aval)
            fields = step.site._asdict() | {field: equation.params["reason"]}
            records.append(Record(operation=name, shapes=(shape,), **fields))
        elif padding.SCOPE in str(equation.source_info.name_stack):
            before, after = (describe_array(v[0].aval) for v in (equation.invars, equation.outvars))
            if equation.primitive.name == "pad":
                pads.append(f"pads {before} to {after}")
            elif equation.primitive.name == "slice" and records:
                copies = (*records[-1].copies, f"trims {before} to {after}")
                records[-1] = dataclasses.replace(records[-1], copies=copies)
    return _with_ragged_dot_reasons(records)


def _without_merged_passes(steps: Iterable[Step]) -> Iterator[Step]:
    """Several gradients may each ask for the same pass over an array, which XLA runs once."""
    seen = set()
    for step, number in value_numbers(steps):
        if not (step.launch and step.launch.name == "quantize_columns" and number in seen):
            yield step
        seen.add(number)


def _with_ragged_dot_reasons(records: list[Record]) -> list[Record]:
    """`ragged_dot` falls back by asking its GEMMs for XLA, so they take over its own records."""
    reasons = {(r.file, r.line): r.fallback for r in records if r.operation == "ragged_dot"}

    def is_its_gemm(r: Record) -> bool:
        return (r.file, r.line) in reasons and r.operation.startswith("grouped") and not r.kernels

    taken = {(r.file, r.line) for r in records if is_its_gemm(r)}
    return [
        dataclasses.replace(r, fallback=reasons[r.file, r.line]) if is_its_gemm(r) else r
        for r in records
        if r.operation != "ragged_dot" or (r.file, r.line) not in taken
    ]


def _record(step: Step, **fields: Any) -> Record:
    assert step.expansion
    own: dict[str, Any] = {
        "operation": step.expansion.operation.name,
        "shapes": tuple(map(describe_array, step.expansion.multiplied)),
    }
    return Record(**step.site._asdict(), **own | fields)


def _launch_record(step: Step, copies: tuple[str, ...]) -> Record:
    launch, expansion, equation = step.launch, step.expansion, step.equation
    assert launch and expansion and expansion.choice
    entry = extension.entry_point(launch.source, launch.target.arch)
    fields: dict[str, Any] = {"kernels": (entry,), "copies": copies}
    fields["fallback"] = expansion.choice.remark
    arguments: list[Any] = [variable.aval for variable in equation.invars]
    fields["microseconds"] = launch.microseconds(arguments)
    if launch.selection:
        plan = launch.selection.plan
        fields["plan"] = str(plan)
        fields["kernels"] += (f"{entry}_finish",) * plan.split_k_workspace
    elif launch.name != expansion.operation.name:
        # An FP8 GEMM first quantises an operand that comes without scales.
        fields |= {"operation": launch.name, "shapes": (describe_array(arguments[0]),)}
    return _record(step, **fields)


def _row(record: Record) -> tuple[str, ...]:
    time = "" if record.microseconds is None else f"{record.microseconds:.1f} us"
    where = f"{Path(record.file).name}:{record.line}"
    return where, record.operation, ", ".join(record.shapes), time, "; ".join(_remarks(record))


def _remarks(record: Record) -> Iterator[str]:
    if record.kernels:
        yield record.plan or f"the {record.operation} kernel"
    yield from record.copies
    yield from filter(None, (record.fallback, record.repeated_work))
