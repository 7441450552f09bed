"""Gives `tune`'s child process on a CPU the times, and the faults, of a GPU's kernels."""

import contextlib
import os
import time
from unittest import mock

from jax_gemm._src.api import measurement


def call(function, behaviours, shared, plans, rest):
    """A plan's behaviour is "hangs", "crashes", or its microseconds."""
    own = [behaviours[plan] for plan in plans]
    if "hangs" in own:
        time.sleep(600)
    if "crashes" in own:
        os._exit(3)
    # Each plan is launched twice to check it, and then they take turns.
    durations = [1e6] * 2 * len(own) + own * measurement.REPEATS
    with mock.patch.multiple(
        measurement, _gemm_durations=lambda: contextlib.nullcontext(durations), _EVICTED_BYTES=4
    ):
        return function(shared, plans, rest)
