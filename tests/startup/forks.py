"""New processes, forked from one that has imported the heavy libraries. That spares each some six seconds.

The server has run nothing and holds no part of RetiLID, so a fork starts as clean as any new process.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing import forkserver
from pathlib import Path

LIBRARIES = [
    "ipykernel.kernelapp",
    "nbformat",
    "pandas",
    "sklearn.covariance",
    "sklearn.linear_model",
    "sklearn.neighbors",
    "sklearn.tree",
    "timm",
    "torch._dynamo",
]


def _begin(function, arguments, environment, folder):
    gc.freeze()
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.current_process().daemon = False  # it may start workers of its own
    for name in [name for name in sys.modules if name.startswith("tqdm")]:
        del sys.modules[name]  # on import, it looks for a notebook and reads the environment
    function(*arguments)


def start(function, *arguments, env, cwd="."):
    """A process that calls the function, in a session of its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES)
    process = context.Process(target=_begin, args=(function, arguments, dict(env), cwd), daemon=True)
    process.start()
    while os.getpgid(process.pid) != process.pid:  # or a signal to its group would reach pytest
        time.sleep(0.01)
    return process


def finish(process, timeout=300):
    """Its exit status. One that hangs is killed."""
    process.join(timeout)
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
    return process.exitcode


def stop_server():
    """Wait for it, so that `time` counts the work of the forks."""
    for process in multiprocessing.active_children():
        process.terminate()
    forkserver._forkserver._stop()


def run_script(script, words, folder):
    """For `start`. What the script prints goes to the files `out` and `err` of the folder."""
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["-c", *map(str, words)]
    exec(script, {"__name__": "__main__"})


def python(script, *words, **environment):
    """What `python -c` does with this script and these words. The libraries have read the old environment."""
    with tempfile.TemporaryDirectory() as folder:
        process = start(run_script, script, words, folder, env=os.environ | environment)
        status = finish(process)
        out, err = (Path(folder, name).read_text("utf-8") for name in ("out", "err"))
    return subprocess.CompletedProcess(words, status, out, err)


def _run_kernel(words):
    sys.argv = words
    runpy.run_module("ipykernel_launcher", run_name="__main__", alter_sys=True)


class Kernel:
    """Stands in for jupyter_client's `launch_kernel`, and for the `Popen` that it returns."""

    stdin = stdout = stderr = None

    def __init__(self, command, env, cwd=None, **_):
        self.process = start(
            _run_kernel, command[command.index("ipykernel_launcher") :], env=env, cwd=cwd or "."
        )
        self.pid = self.process.pid

    def poll(self):
        return self.process.exitcode

    wait = poll  # it is asked only once the kernel has ended

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)
