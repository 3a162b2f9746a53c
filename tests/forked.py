"""The command in a process of its own, forked from one that has done the ten seconds of imports."""

import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["ppo_lightning.cli.study", "wandb"])


class Forked:
    """As much of ``subprocess.Popen`` as the tests use."""

    def __init__(self, args, variables):
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = CONTEXT.Process(target=run, args=(args, variables, self.log.name))
        self.process.start()
        self.pid, self.kill, self.terminate = (
            self.process.pid,
            self.process.kill,
            self.process.terminate,
        )

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self, timeout=None):
        self.process.join(timeout)
        assert self.returncode is not None, "the command did not end"
        return Path(self.log.name).read_bytes().decode(), None


def run(args, variables, log):
    os.environ.clear()
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    sys.argv[1:] = args
    runpy.run_module("ppo_lightning", run_name="__main__", alter_sys=True)
