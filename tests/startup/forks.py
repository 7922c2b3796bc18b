"""New processes, forked from one that has imported the heavy libraries. That spares each some six seconds.

The server has run nothing and holds no part of RetiLID, so a fork starts as clean as any new process.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import time
from multiprocessing import forkserver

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


def stop_server():
    """Wait for it, so that `time` counts the work of the forks."""
    for process in multiprocessing.active_children():
        process.terminate()
    forkserver._forkserver._stop()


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
