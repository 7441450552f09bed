"""A byte-level MoE language model, trained in bfloat16 and in FP8 from one seed and on one text.

`python examples/moe_fp8_training.py --steps 1000` runs it, given flax and optax. The default text
is Python's own documentation (copyright the Python Software Foundation, under the PSF License),
which is read from the standard library.
"""

from __future__ import annotations

import argparse
import functools
import json
import re
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax
from moe_language_model import Block, Experts

import jax_gemm as jg

LENGTH, LAGS, FINAL_STEPS = 128, 4, 100
LAYERS = {"bfloat16": jg.moe, "FP8": functools.partial(jg.moe, fp8=True)}
# Tuning XLA's own GEMMs would take longer than training does.
QUICK_COMPILE = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class ByteModel(nnx.Module):
    """Each position embeds its last few bytes, which is all that it knows of their order."""

    def __init__(self, experts: Experts, depth: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(LAGS * 256, hidden, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(experts, hidden, hidden, rngs) for _ in range(depth)))
        self.norm = nnx.RMSNorm(hidden, rngs=rngs)
        self.head = nnx.Linear(hidden, 256, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        padded = jnp.pad(tokens.astype(jnp.int32), [(0, 0), (LAGS - 1, 0)])
        recent = jnp.stack([padded[:, i : i + LENGTH] + 256 * i for i in range(LAGS)])
        return self.head(self.norm(self.blocks(self.embed(recent).sum(axis=0))))


def python_documentation() -> bytes:
    """The language reference that `help()` shows and the library's docstrings, without repeats."""
    library, pages = Path(sysconfig.get_path("stdlib")), list(topics.values())
    for path in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
        if path.parent.name not in ("test", "site-packages", "pydoc_data"):
            pages += re.findall(r'"""(.*?)"""', path.read_text("utf-8", "ignore"), re.DOTALL)
    paragraphs = (" ".join(part.split()) for page in pages for part in page.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs)).encode()


def batches(text: bytes, steps: int, batch: int) -> tuple[np.ndarray, np.ndarray]:
    """[steps, batch, LENGTH + 1] bytes to train on, and a tenth of the text as held-out batches."""
    size = batch * (LENGTH + 1)
    if len(text) < 10 * size:
        raise ValueError(f"the text needs at least {10 * size:,} bytes, and has {len(text):,}")
    rows = np.frombuffer(text[: len(text) // size * size], np.uint8).reshape(-1, LENGTH + 1)
    shuffled = np.random.default_rng(0).permutation(rows).reshape(-1, batch, LENGTH + 1)
    held_out, training = np.split(shuffled, [len(shuffled) // 10])
    return training[np.arange(steps) % len(training)], held_out


def train(
    graph: nnx.GraphDef, parameters: nnx.State, training: Array, held_out: Array
) -> tuple[Array, Array]:
    """The loss at each step and the final held-out loss, as one program to compile."""
    steps = len(training)
    rate = optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 20, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95))

    def loss_of(parameters: nnx.State, text: Array) -> Array:
        logits, labels = nnx.merge(graph, parameters)(text[:, :-1]), text[:, 1:].astype(jnp.int32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(carry: tuple, text: Array) -> tuple[tuple, Array]:
        parameters, state = carry
        loss, gradients = jax.value_and_grad(loss_of)(parameters, text)
        updates, state = optimizer.update(gradients, state, parameters)
        return (optax.apply_updates(parameters, updates), state), loss

    (parameters, _), losses = lax.scan(step, (parameters, optimizer.init(parameters)), training)
    return losses, lax.map(functools.partial(loss_of, parameters), held_out).mean()


def compare(depth: int, hidden: int, seed: int, *texts: np.ndarray) -> dict[str, dict]:
    """Each run's losses on the results of `batches`. The programs compile side by side."""

    def model(experts: Experts) -> ByteModel:
        return ByteModel(experts, depth, hidden, nnx.Rngs(jax.random.key(seed, impl="rbg")))

    programs, runs = {}, {}
    with ThreadPoolExecutor() as pool:
        for name, experts in LAYERS.items():
            graph, shapes = nnx.split(nnx.eval_shape(functools.partial(model, experts)))
            lowered = jax.jit(functools.partial(train, graph)).lower(shapes, *texts)
            programs[name] = pool.submit(lowered.compile, QUICK_COMPILE)
        parameters = jax.jit(lambda: nnx.state(model(jg.moe)))()
    for name, program in programs.items():
        losses, held_out_loss = jax.device_get(program.result()(parameters, *texts))
        runs[name] = {
            "losses": losses.tolist(),
            "final_loss": float(losses[-FINAL_STEPS:].mean()),
            "held_out_loss": float(held_out_loss),
        }
    return runs


def report(runs: dict[str, dict]) -> None:
    twin, in_fp8 = runs.values()
    steps = len(twin["losses"])

    def show(label: str, loss: float, fp8_loss: float) -> None:
        print(
            f"{label}: {loss:.4f} in bfloat16, {fp8_loss:.4f} in FP8 ({fp8_loss / loss - 1:+.2%})"
        )

    for step in range(0, steps, max(steps // 20, 1)):
        show(f"Step {step:4}", twin["losses"][step], in_fp8["losses"][step])
    show(f"Last {min(steps, FINAL_STEPS)} steps", twin["final_loss"], in_fp8["final_loss"])
    show("Held out", twin["held_out_loss"], in_fp8["held_out_loss"])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"steps": 1000, "batch": 16, "depth": 2, "hidden": 256}
    for name, default in (sizes | {"seed": 0}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"(default: {default})")
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--output", type=Path, help="a JSON file for `python -m benchmarks.chart`")
    options = parser.parse_args(argv)
    sizes = {name: getattr(options, name) for name in sizes}
    if min(sizes.values()) < 1:
        parser.error("--steps, --batch, --depth and --hidden must be positive")
    try:
        text = options.text.read_bytes() if options.text else python_documentation()
        training, held_out = batches(text, options.steps, options.batch)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    passes = training.size / (len(text) - held_out.size)
    print(f"{len(text):,} bytes of text; training reads its share {passes:.2f} times")
    runs = compare(options.depth, options.hidden, options.seed, training, held_out)
    report(runs)
    if options.output:
        setting = {"device": jax.devices()[0].device_kind, "seed": options.seed, **sizes}
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(setting | {"text_bytes": len(text), "runs": runs}))


if __name__ == "__main__":
    main()
