"""An in-process job runner, a private Redis, and real `corepair worker` processes."""

import contextlib
import os
import signal
import subprocess

import pytest

from support.prerequisites import COREPAIR, REPOSITORY, find_free_port, find_program
from support.servers import wait_until


def run_queued_jobs(service):
    from corepair.control.jobs import runner
    from corepair.control.registry import JOB_HANDLERS

    return runner.run_queued_jobs(service, JOB_HANDLERS)


class Process:
    """A program and whatever it starts, with its output in `log`."""

    def __init__(self, command, log, **environment):
        self.command, self.log = command, log
        self.environment = {**os.environ, "PYTHONPATH": str(REPOSITORY / "src"), **environment}
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                env=self.environment,
                cwd=self.log.parent,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
        self.process.wait()

    def wait_until(self, condition):
        def check_condition():
            assert self.process.poll() is None, self.log.read_text()
            return condition()

        wait_until(check_condition, self.log.name)


@pytest.fixture
def spawn(tmp_path):
    processes = []

    def spawn_process(*command, **environment):
        log = tmp_path / f"process-{len(processes)}.log"
        processes.append(Process(list(map(str, command)), log, **environment))
        return processes[-1]

    yield spawn_process
    for process in processes:
        process.kill()


@pytest.fixture
def redis(spawn):
    """Has `url`. Its data does not persist across `kill` and `start`."""
    port = find_free_port()
    options = ["--bind", "127.0.0.1", "--port", port, "--save", ""]
    server = spawn(find_program("redis-server", "redis-server"), *options)
    server.url = f"redis://127.0.0.1:{port}/0"
    server.wait_until(lambda: "Ready to accept" in server.log.read_text())
    return server


@pytest.fixture
def worker(spawn, tmp_path):
    """worker("--periodic", COREPAIR_X="y") starts a worker; call its `wait_until_ready`."""

    def start_worker(*arguments, **environment):
        alive = tmp_path / f"alive-{find_free_port()}"
        process = spawn(*COREPAIR, "worker", "--alive-file", alive, *arguments, **environment)
        process.wait_until_ready = lambda: process.wait_until(alive.exists)
        return process

    return start_worker
