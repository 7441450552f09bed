"""Runs functions in another process. A kernel that hangs or traps spoils only that one."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, TypeVar

T = TypeVar("T")

# CUDA does not survive a fork, and multiprocessing's spawn would run the user's script again.
_MAIN = f"""
import sys
from multiprocessing.connection import Connection
pipe = Connection(int(sys.argv[1]))
sys.path[:] = sys.argv[2:]
from {__name__} import _serve
_serve(pipe)
"""


class CallFailed(Exception):
    """The function raised, took too long, or ended its process."""


class Worker:
    """Keeps one process from call to call, and starts another after a failure."""

    def __init__(self, time_limit: float, environment: Mapping[str, str] | None = None) -> None:
        self.time_limit = time_limit
        self._environment = environment or {}
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        process, pipe = self._running = self._running or _start(self._environment)
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        # Rather than a wait for the answer, since sending large arguments can block too.
        timer = threading.Timer(self.time_limit, expire)
        timer.start()
        try:
            pipe.send((function, arguments))
            succeeded, answer = pipe.recv()
        except (EOFError, OSError):
            succeeded, answer = False, f"the process ended with status {process.wait()}"
        finally:
            timer.cancel()
            timer.join()
        if expired.is_set():
            succeeded, answer = False, f"no answer in {self.time_limit:g} s"
        if succeeded:
            return answer
        self.close()
        raise CallFailed(answer)

    def close(self) -> None:
        if self._running:
            process, pipe = self._running
            self._running = None
            with process, pipe:
                process.kill()


def _start(environment: Mapping[str, str]) -> tuple[subprocess.Popen[bytes], Connection]:
    # The GPU may be in use, and XLA would spend seconds tuning each of its own GEMMs.
    for_xla = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_FLAGS": f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}",
    }
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno()), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            env={**os.environ, **for_xla, **environment},
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the parent to handle.
        )
    return process, ours


def _serve(pipe: Connection) -> None:
    os.set_inheritable(pipe.fileno(), False)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            try:
                pipe.send((True, function(*arguments)))
            except Exception as error:
                pipe.send((False, f"{type(error).__name__}: {error}"))


def _exit_with_parent() -> None:
    """Standard input ends when the parent does. A hung kernel must not keep the GPU after that."""
    os.read(0, 1)
    os._exit(1)
