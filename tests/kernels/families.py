"""Every kind of kernel, as a job to do and the plan to do it with."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jax_gemm as jg
from jax_gemm._src.core import target
from jax_gemm._src.tuning.ranking import ranked_plans
from jax_gemm._src.tuning.tunings import choosing
from kernels import weight_only_jobs as decoding
from kernels.jobs import (
    F32,
    Job,
    dense,
    dense_gradient,
    fp8_wgrad,
    gated,
    grouped,
    pair_of_halves,
    pair_of_terms,
    planes,
    quantizing,
    residual,
    row_sums,
    unsorted,
    wgrad,
)


class Family(NamedTuple):
    make_job: Callable[[], Job]
    config: jg.Config
    # The plan's fields that a Config cannot set.
    wanted: dict
    needs_fp8: bool

    def planned(self):
        def choose(problem, gpu, config):
            plans = ranked_plans(problem, gpu, config)
            plan = next(p for p in plans if dataclasses.replace(p, **self.wanted) == p)
            # The dynamic scheduler is for larger problems than these.
            is_ragged = problem.kind != "batched" and plan.backend == "sm90"
            return dataclasses.replace(plan, dynamic_scheduler=is_ragged and plan.split_k == 1)

        return choosing(choose)

    def serves(self, name):
        gpu = target.named(name)
        if self.config.backend == "sm90":
            return gpu.capability == 90
        (m, n, k), ctas = self.config.tile, self.wanted["ctas_per_sm"]
        # Each CTA needs two stages of 16-bit operands.
        if ctas > 1 and ctas * 2 * (m + n) * k * 2 > gpu.shared_bytes:
            return False
        return (gpu.has_fp8 or not self.needs_fp8) and (gpu.has_clusters or not self.config.pdl)


def _family(backend, tile, job, *job_arguments, ping_pong=False, ctas_per_sm=1, **options):
    fields = {"swap_ab": False, "split_k": 1, "cluster": (1, 1), "pdl": None, "stages": None}
    config = {name: options.pop(name, default) for name, default in fields.items()}
    return Family(
        lambda: job(*job_arguments, **options),
        jg.Config(backend=backend, tile=tile, **config),
        {"ping_pong": ping_pong, "ctas_per_sm": ctas_per_sm},
        needs_fp8="block" in options or job in (quantizing, fp8_wgrad),
    )


def _sm90(*arguments, **options):
    return _family("sm90", *arguments, **options)


def _mma(*arguments, **options):
    return _family("mma", *arguments, **options)


_WIDE, _TALL, _SQUARE = (128, 256, 64), (256, 128, 64), (128, 128, 64)
_FP8 = {"block": (128, 128)}
_TRANSPOSING = {"layout": "kn", "swap_ab": True, **_FP8}
FAMILIES = {
    "sm90-dense": _sm90(_WIDE, dense, batch=(7,), cluster=(2, 1)),
    "sm90-dense-one-warpgroup": _sm90((64, 64, 64), dense, dtype=np.float16),
    "sm90-dense-kn": _sm90(_TALL, dense, layout="kn", cluster=(2, 2), pdl=False),
    "sm90-dense-odd-width": _sm90((128, 208, 64), dense, n=1111, cluster=(1, 2)),
    "sm90-dense-float32": _sm90(_SQUARE, dense, batch=(7,), out=F32, ping_pong=True),
    "sm90-dense-swapped": _sm90((192, 128, 64), dense, swap_ab=True, layout="kn", cluster=(2, 1)),
    "sm90-decode": _sm90((16, 64, 128), dense, 13, swap_ab=True, split_k=3),
    "sm90-decode-batched": _sm90((16, 64, 64), dense, 13, batch=(20,), swap_ab=True, ctas_per_sm=2),
    "sm90-decode-wide": _sm90((64, 128, 64), dense, 50, swap_ab=True, split_k=8, layout="kn"),
    "sm90-dense-gradient": _sm90(_WIDE, dense_gradient, cluster=(2, 1)),
    "sm90-dense-gradient-split": _sm90(_SQUARE, dense_gradient, split_k=2),
    "sm90-grouped": _sm90(_WIDE, grouped, cluster=(1, 2)),
    "sm90-grouped-paired-rows": _sm90(_WIDE, grouped, cluster=(2, 1), layout="kn"),
    "sm90-grouped-swapped": _sm90(_TALL, grouped, swap_ab=True, cluster=(1, 2)),
    "sm90-grouped-ping-pong": _sm90(
        (192, 128, 64), grouped, swap_ab=True, ping_pong=True, cluster=(1, 2)
    ),
    "sm90-grouped-split": _sm90((32, 128, 64), grouped, swap_ab=True, split_k=2),
    "sm90-gather": _sm90(_WIDE, grouped, gathered=True),
    "sm90-gather-swapped": _sm90(_TALL, grouped, gathered=True, swap_ab=True),
    "sm90-planes": _sm90(_WIDE, planes, (128, 448)),
    "sm90-planes-unaligned": _sm90(_SQUARE, planes, (3, 301, 310), cluster=(1, 2)),
    "sm90-planes-odd-width": _sm90((128, 96, 64), planes, (128, 448)),
    "sm90-wgrad": _sm90(_WIDE, wgrad, cluster=(2, 1)),
    "sm90-wgrad-ping-pong": _sm90((128, 192, 64), wgrad, ping_pong=True, cluster=(2, 1)),
    "sm90-wgrad-no-ids": _sm90(_TALL, wgrad, ids=None, cluster=(1, 2)),
    "sm90-wgrad-gather-a": _sm90(_WIDE, wgrad, gathered="a", cluster=(2, 1)),
    "sm90-wgrad-gather-b": _sm90(_TALL, wgrad, gathered="b", cluster=(1, 2)),
    "sm90-gated": _sm90(_WIDE, gated, cluster=(2, 1)),
    "sm90-gated-swapped": _sm90((128, 256, 64), gated, swap_ab=True, layout="kn", width=324),
    "sm90-gated-exchanged": _sm90(_TALL, gated, swap_ab=True, cluster=(1, 2)),
    "sm90-gated-keeps-float32": _sm90(_WIDE, gated, kept=F32),
    "sm90-gated-exchanged-float32": _sm90(_TALL, gated, swap_ab=True, kept=F32),
    "sm90-grouped-float32-swapped": _sm90((112, 128, 64), grouped, swap_ab=True, out=F32, n=1111),
    "sm90-wgrad-float32": _sm90(_WIDE, wgrad, out=F32),
    "sm90-halves": _sm90(_WIDE, pair_of_halves, gathered=True, cluster=(2, 1)),
    "sm90-halves-swapped": _sm90(_TALL, pair_of_halves, swap_ab=True, layout="kn", width=323),
    "sm90-halves-fp8": _sm90((128, 256, 128), pair_of_halves, gathered=True, width=323, **_FP8),
    "sm90-terms": _sm90(_WIDE, pair_of_terms, layout="kn", cluster=(1, 2)),
    "sm90-terms-ping-pong": _sm90((192, 128, 64), pair_of_terms, swap_ab=True, ping_pong=True),
    "sm90-terms-split": _sm90((32, 128, 64), pair_of_terms, swap_ab=True, split_k=2, n=200),
    "sm90-residual": _sm90((128, 208, 64), residual, cluster=(2, 1)),
    "sm90-residual-swapped": _sm90((192, 128, 64), residual, swap_ab=True, stages=2),
    "sm90-row-sums-gather": _sm90((128, 192, 64), row_sums, gathered=True, cluster=(2, 1)),
    "sm90-row-sums": _sm90(_SQUARE, row_sums, ping_pong=True, cluster=(1, 2)),
    "sm90-fp8": _sm90((128, 256, 128), dense, batch=(7,), cluster=(2, 1), **_FP8),
    "sm90-fp8-64": _sm90((128, 192, 128), dense, block=(64, 64), out=F32),
    "sm90-fp8-decode": _sm90((16, 64, 256), dense, 13, swap_ab=True, split_k=2, **_FP8),
    "sm90-fp8-grouped": _sm90((256, 128, 128), grouped, cluster=(1, 2), **_FP8),
    "sm90-fp8-gather": _sm90((128, 128, 128), grouped, swap_ab=True, gathered=True, **_FP8),
    "sm90-fp8-gated-inside-a-block": _sm90((128, 128, 128), gated, width=323, **_FP8),
    "sm90-fp8-row-scales": _sm90((128, 128, 128), dense, block=(1, 128)),
    "sm90-fp8-row-sums": _sm90((128, 128, 128), row_sums, gathered=True, **_FP8),
    "sm90-fp8-wgrad": _sm90((112, 256, 128), fp8_wgrad, swap_ab=True, cluster=(2, 1)),
    "sm90-fp8-wgrad-no-ids": _sm90((128, 128, 128), fp8_wgrad, ids=None, cluster=(1, 2)),
    "sm90-fp8-kn": _sm90((112, 256, 128), grouped, n=2096, **_TRANSPOSING),
    "sm90-fp8-kn-decode": _sm90(
        (16, 64, 256), dense, 13, 1104, **_TRANSPOSING | {"block": (64, 64)}
    ),
    "sm90-unsorted": _sm90((64, 48, 128), unsorted),
    "sm90-fp8-unsorted": _sm90((16, 128, 256), unsorted, swap_ab=True, split_k=2, **_FP8),
    "sm90-fp8-quantizing": _sm90((128, 256, 128), quantizing, 128),
    "mma-dense": _mma(_SQUARE, dense, batch=(7,)),
    "mma-dense-large-warp-tiles": _mma(_SQUARE, dense, ctas_per_sm=2),
    "mma-dense-kn": _mma((64, 128, 128), dense, layout="kn", dtype=np.float16, out=F32, stages=2),
    "mma-decode": _mma((16, 64, 128), dense, 13, swap_ab=True, split_k=3, ctas_per_sm=2),
    "mma-decode-pdl": _mma((8, 16, 256), dense, 5, swap_ab=True, pdl=True),
    "mma-split-in-scratch": _mma((32, 64, 64), dense, 50, split_k=11),
    "mma-split-in-scratch-pdl": _mma((32, 64, 64), dense, 50, split_k=11, pdl=True),
    "mma-dense-gradient": _mma(_SQUARE, dense_gradient, split_k=10),
    "mma-grouped": _mma((64, 128, 64), grouped),
    "mma-grouped-split": _mma((16, 64, 64), grouped, swap_ab=True, layout="kn", split_k=2, n=200),
    "mma-gather": _mma(_WIDE, grouped, gathered=True),
    "mma-planes": _mma((64, 64, 64), planes, (3, 301, 310)),
    "mma-wgrad": _mma(_SQUARE, wgrad),
    "mma-wgrad-gather": _mma((64, 128, 64), wgrad, gathered="b", ids=None),
    "mma-gated": _mma(_SQUARE, gated, layout="kn"),
    "mma-gated-split": _mma((32, 64, 64), gated, swap_ab=True, split_k=9),
    "mma-halves": _mma(_SQUARE, pair_of_halves, layout="kn", gathered=True),
    "mma-halves-fp8": _mma((64, 128, 128), pair_of_halves, width=323, **_FP8),
    "mma-terms": _mma((32, 64, 64), pair_of_terms, split_k=2, n=200),
    "mma-terms-split-in-workspace": _mma((32, 64, 64), pair_of_terms, split_k=9, n=200),
    "mma-row-sums": _mma((64, 128, 64), row_sums),
    "mma-fp8": _mma((128, 128, 128), dense, **_FP8),
    "mma-fp8-64": _mma((16, 64, 128), dense, 13, swap_ab=True, block=(128, 64), split_k=2),
    "mma-fp8-gather": _mma((64, 64, 128), grouped, gathered=True, **_FP8),
    "mma-fp8-quantizing": _mma((64, 256, 128), quantizing, 128, stages=2),
    "mma-fp8-quantizing-64": _mma((32, 128, 128), quantizing, 64),
    "mma-fp8-kn": _mma((32, 128, 128), pair_of_halves, width=320, **_TRANSPOSING),
    "mma-fp8-wgrad": _mma((64, 128, 128), fp8_wgrad),
    "mma-fp8-row-scales": _mma((64, 64, 128), grouped, block=(1, 128)),
}

_F16, _KN = {"dtype": np.dtype(np.float16)}, {"layout": "kn"}
# The tile, the job, its format, and options. Each of the four ways to read w is here on each
# mainloop, and each of the three ways to scale.
_WEIGHT_ONLY = {
    "sm90-int4": (_TALL, decoding.dense, "int4", {"cluster": (1, 2)}),
    "sm90-int4-decode": ((8, 128, 512), decoding.dense, "int4 with zeros", {"m": 5, "split_k": 2}),
    "sm90-int4-odd-groups": (
        (16, 64, 256),
        decoding.dense,
        ("int4", 96),
        {"m": 13, "ctas_per_sm": 3, **_F16},
    ),
    "sm90-mxfp4": ((16, 64, 128), decoding.grouped, "mxfp4", {"gathered": True, "ctas_per_sm": 2}),
    "sm90-mxfp4-few-rows": ((32, 256, 256), decoding.dense, "mxfp4", {"m": 11}),
    "sm90-mxfp4-halves": (_WIDE, decoding.gated, "mxfp4", {"is_pair": True}),
    "sm90-nvfp4-gated": ((16, 128, 256), decoding.gated, "nvfp4", {"split_k": 2}),
    "sm90-nvfp4-exchanged": (_TALL, decoding.gated, "nvfp4", {"is_pair": True}),
    "sm90-nvfp4-dgrad": (_TALL, decoding.grouped, "nvfp4", _KN),
    "sm90-int4-terms": (_WIDE, decoding.pair_of_terms, "int4 with zeros", {}),
    "sm90-mxfp4-row-sums": ((128, 128, 128), decoding.row_sums, "mxfp4", {}),
    "sm90-e4m3": (_SQUARE, decoding.gated, "fp8", {}),
    "sm90-e4m3-columns": ((64, 64, 128), decoding.dense, ("fp8", (64, 1)), {"sizes": (200, 300)}),
    "sm90-e4m3-dgrad": (_TALL, decoding.grouped, "mxfp8", {"sizes": (1001, 333), **_KN}),
    "sm90-e4m3-dense-dgrad": (_WIDE, decoding.dense, ("fp8", (64, 64)), _KN),
    "sm90-e4m3-terms": (_TALL, decoding.pair_of_terms, "fp8", {}),
    "mma-int4": (_SQUARE, decoding.grouped, "int4 with zeros", {}),
    "mma-mxfp4-decode": ((8, 64, 256), decoding.dense, "mxfp4", {"m": 5, "split_k": 3, **_F16}),
    "mma-nvfp4-halves": ((32, 128, 128), decoding.gated, "nvfp4", {"is_pair": True, "split_k": 9}),
    "mma-mxfp4-row-sums": ((64, 128, 64), decoding.row_sums, "mxfp4", {}),
    "mma-e4m3": ((64, 64, 128), decoding.gated, "fp8 per channel", {}),
    "mma-e4m3-terms": ((64, 128, 64), decoding.pair_of_terms, ("fp8", (64, 1)), {}),
}
FAMILIES |= {
    name: _family(name.split("-")[0], tile, job, format, swap_ab=True, **options)
    for name, (tile, job, format, options) in _WEIGHT_ONLY.items()
}
