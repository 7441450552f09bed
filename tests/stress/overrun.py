"""Writes one word past the end of a result, for `sanitize` to prove that memcheck would see it."""

import jax
import numpy as np

from jax_gemm._src.backends import cuda
from jax_gemm._src.jit import source

kernel = source.route(counts_first=False)
faulty = kernel.text.replace("Kernel::run(p);", "p.offsets[p.experts + 1] = 0;")
assert faulty != kernel.text
source.route = lambda counts_first: kernel._replace(text=faulty)
jax.block_until_ready(jax.jit(lambda ids: cuda.route(ids, 4))(np.zeros((8, 2), np.int32)))
