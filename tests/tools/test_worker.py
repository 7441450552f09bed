"""The child process of `jax-gemm check` and `tune`."""

import os
import subprocess
import sys

import pytest

from jax_gemm._src.core.worker import CallFailed, Worker


def test_the_time_limit_covers_a_child_that_does_not_read_yet():
    with pytest.raises(CallFailed, match=r"no answer in 0\.01 s"):
        Worker(time_limit=0.01).call(len, bytes(2**24))


SCRIPT = """
import os
from jax_gemm._src.core.worker import Worker

worker = Worker(60)
print(worker.call(os.getenv, "XLA_PYTHON_CLIENT_PREALLOCATE"), flush=True)
worker.call(exec, f"import os, time; os.kill({os.getpid()}, 9); time.sleep(90)")
"""


def test_a_script_needs_no_main_guard_and_a_hung_child_ends_with_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    # The child shares the output's pipe, so this returns only when both have ended.
    done = subprocess.run(
        [sys.executable, script], env=environment, stdout=subprocess.PIPE, text=True, timeout=60
    )
    assert (done.returncode, done.stdout) == (-9, "false\n")
