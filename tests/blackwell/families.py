"""Every kind of `sm100` kernel, as a job to do and the config to do it with.

The shapes are small, for the model's sake, but leave a partial tile on every axis.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from kernels import jobs
from kernels import weight_only_jobs as decoding

import jax_gemm as jg


class Family(NamedTuple):
    make_job: Callable[[], jobs.Job]
    config: jg.Config


def _family(tile, job, *arguments, **options):
    fields = {"swap_ab": False, "cluster": (1, 1), "pdl": None, "stages": None}
    config = {name: options.pop(name, default) for name, default in fields.items()}
    make_job = functools.partial(job, *arguments, **options)
    return Family(make_job, jg.Config(backend="sm100", tile=tile, **config))


def _weight_only(tile, job, format, **options):
    return _family(tile, job, format, swap_ab=True, **options)


_dense = functools.partial(jobs.dense, m=600, n=600, k=424)
_grouped = functools.partial(jobs.grouped, n=328, k=208)

_WIDE, _TALL, _SQUARE = (128, 256, 64), (256, 128, 64), (128, 128, 64)
_FP8 = {"block": (128, 128)}
# CTAs pair up in a cluster of even m, or if swapped in one of (1, even n).
FAMILIES = {
    "dense": _family(_WIDE, _dense, batch=(3,), stages=3),
    "dense-pair": _family(_WIDE, _dense, batch=(3,), cluster=(2, 1), pdl=True),
    "dense-kn-multicast": _family(_TALL, _dense, layout="kn", cluster=(1, 2), dtype=np.float16),
    "dense-two-pairs": _family((128, 208, 128), _dense, n=601, cluster=(2, 2), out=jobs.F32),
    "dense-kn-four-pairs": _family(_WIDE, _dense, layout="kn", cluster=(4, 2)),
    "decode": _family((16, 128, 128), _dense, m=13, swap_ab=True),
    "dense-swapped-multicast": _family((96, 128, 64), _dense, swap_ab=True, cluster=(2, 2)),
    "dense-gradient": _family(_SQUARE, jobs.dense_gradient, cluster=(2, 1)),
    "grouped": _family(_WIDE, _grouped, cluster=(2, 1)),
    "grouped-swapped": _family((192, 128, 64), _grouped, swap_ab=True, layout="kn", cluster=(1, 4)),
    "gather": _family(_WIDE, _grouped, gathered=True),
    "gather-swapped": _family((96, 128, 64), _grouped, gathered=True, swap_ab=True, cluster=(2, 1)),
    "halves": _family(_WIDE, jobs.pair_of_halves, cluster=(2, 1), layout="kn", width=323),
    "halves-swapped": _family((48, 256, 64), jobs.pair_of_halves, swap_ab=True, cluster=(1, 2)),
    "terms": _family(_WIDE, jobs.pair_of_terms, cluster=(2, 1), n=328),
    "planes": _family(_SQUARE, jobs.planes, (3, 301, 310), cluster=(1, 2)),
    "wgrad": _family(_WIDE, jobs.wgrad, cluster=(2, 1)),
    "wgrad-gather": _family(_WIDE, jobs.wgrad, gathered="b", cluster=(1, 2)),
    "gated": _family(_SQUARE, jobs.gated, cluster=(2, 1)),
    "gated-kn": _family(_WIDE, jobs.gated, cluster=(2, 1), layout="kn"),
    "gated-swapped": _family((48, 256, 64), jobs.gated, swap_ab=True),
    "gated-swapped-float32": _family((48, 256, 64), jobs.gated, swap_ab=True, kept=jobs.F32),
    "unsorted": _family((16, 256, 64), jobs.unsorted, swap_ab=True),
    "row-sums": _family(_SQUARE, jobs.row_sums),
    "fp8": _family((128, 256, 128), _dense, batch=(3,), k=848, cluster=(2, 1), **_FP8),
    "fp8-64": _family((128, 96, 256), _dense, k=848, block=(64, 64), out=jobs.F32),
    "fp8-grouped-swapped": _family((64, 128, 128), _grouped, swap_ab=True, cluster=(1, 2), **_FP8),
    "fp8-halves-gather": _family((128, 256, 128), jobs.pair_of_halves, gathered=True, **_FP8),
    "fp8-wgrad": _family((128, 128, 128), jobs.fp8_wgrad, cluster=(2, 1)),
    "fp8-quantizing": _family((128, 256, 128), jobs.quantizing, 128),
    "fp8-activation-gather": _family((128, 256, 128), jobs.fp8_activation),
    # Narrow tiles, on .ws.
    "ws-64-gated": _family((64, 256, 64), jobs.gated, cluster=(2, 1), layout="kn"),
    "ws-64-swapped": _family((128, 64, 64), _dense, m=200, swap_ab=True, cluster=(1, 2)),
    "ws-32-fp8": _family((32, 128, 128), _dense, m=77, **_FP8),
    # Weight-only, with A in tensor memory.
    "int4": _weight_only((48, 128, 64), decoding.dense, "int4 with zeros", m=77, cluster=(1, 2)),
    "nvfp4-halves-gather": _weight_only((96, 256, 128), decoding.gated, "nvfp4", is_pair=True),
    "mxfp4-row-sums-gather": _weight_only((64, 128, 256), decoding.row_sums, "mxfp4"),
    "e4m3-terms": _weight_only((256, 128, 128), decoding.pair_of_terms, "fp8"),
}
