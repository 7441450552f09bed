"""A `Problem` or a `Config` as JSON: the fields that differ from their defaults."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_gemm._src.core.config import Config
from jax_gemm._src.core.formats import FAMILIES, Format
from jax_gemm._src.tuning.problem import Problem


def to_json(value: Any) -> Any:
    if not isinstance(value, Problem | Config | Format):
        return value.name if isinstance(value, np.dtype) else value
    fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {
        field.name: to_json(own)
        for field, own in fields
        if field.default is dataclasses.MISSING or own != field.default
    }


def problem_from_json(fields: dict[str, Any]) -> Problem:
    """Raises `TypeError` unless the fields are a problem's, and of sizes that one can have."""
    annotations = {field.name: str(field.type) for field in dataclasses.fields(Problem)}
    for name, value in fields.items():
        if name not in annotations or not _is_valid(value, annotations[name]):
            raise TypeError(f"a problem cannot have this {name!r}")
    values: dict[str, Any] = {
        name: tuple(own) if isinstance(own, list) else own for name, own in fields.items()
    }
    if values.get("w_format"):
        values["w_format"] = _format_from_json(**values["w_format"])
    if values.get("unquantized_x"):
        values["unquantized_x"] = jnp.dtype(values["unquantized_x"])
    problem = Problem(**values | {"dtype": jnp.dtype(values.get("dtype", "missing"))})
    if 0 in (problem.m, problem.n, problem.k, problem.batch, problem.terms):
        raise TypeError("a problem's sizes must be positive")
    return problem


def _format_from_json(
    name: Any, block: Any, scale_dtype: Any = "float32", has_zeros: Any = False
) -> Format:
    dtypes = {own.name: own for own in FAMILIES[name].scale_dtypes} if name in FAMILIES else {}
    rows, columns = block if len(block) == 2 else (0, 0)
    has_block = all(side is None or (_is_valid(side, "int") and side) for side in (rows, columns))
    if scale_dtype not in dtypes or not has_block or not _is_valid(has_zeros, "bool"):
        raise TypeError("a problem cannot have this 'w_format'")
    return Format(name, (rows, columns), dtypes[scale_dtype], has_zeros)


def _is_valid(value: Any, annotation: str) -> bool:
    """The bounds keep a damaged file from costing the planner unbounded time or memory."""
    if value is None:
        return annotation.endswith("None")
    if annotation == "int":
        return type(value) is int and 0 <= value < 2**31
    if annotation == "bool":
        return type(value) is bool
    if annotation.startswith("tuple"):
        is_short = isinstance(value, list | tuple) and len(value) <= 1024
        return is_short and all(_is_valid(item, "int") for item in value)
    if annotation.startswith("Format"):
        return isinstance(value, dict) and bool(value)
    if annotation.startswith("Literal"):
        return isinstance(value, str) and repr(value) in annotation
    return isinstance(value, str) and bool(re.fullmatch(r"(b?float|u?int)\w{1,16}", value))
