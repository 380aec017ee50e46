"""Runs unmodified tools that were written for Slurm against a local cluster."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from support.batch_systems.slurm_commands import SlurmCommands
from support.programs.tools import installed_once
from support.waiting import wait_until

REQUIREMENTS = Path(__file__).parents[2] / "tools/slurm_clients/requirements"
PROGRAMS = Path(__file__).parents[2] / "tools/slurm_clients/programs"
TIMEOUT_SECONDS = 240
ENDED = ("succeeded", "failed", "cancelled")


def install_tool(name):
    """Installs a tool's pinned packages in a cached environment without Refab, and returns its folder of programs."""
    requirements = REQUIREMENTS / f"{name}.txt"
    # The digest is part of the folder's name, so that a changed pin gives a new environment.
    digest = hashlib.sha256(requirements.read_bytes()).hexdigest()[:8]
    create = [sys.executable, "-m", "venv", "--without-pip", None]
    pip = [sys.executable, "-m", "pip", "--python", None, "install", "--quiet", "--no-deps", "-r", requirements]
    return installed_once(f"{name}-{digest}", create, pip)


class SlurmClient:
    """One tool, with Refab's Slurm commands on its PATH, and a folder that is also its home folder."""

    def __init__(self, name, cluster, folder):
        self.cluster = cluster
        self.folder = folder
        self.env = SlurmCommands.of_refab(cluster, folder).env
        self.env |= {"PATH": f"{install_tool(name)}:{self.env['PATH']}", "HOME": str(folder)}
        self._log = folder / "tool.log"
        self._earlier_ids = {job.id for job in cluster.client.jobs()}

    @contextmanager
    def started(self, *command):
        """Afterwards, it ends whatever the tool has left running, and prints its output for pytest's report."""
        with self._log.open("w") as log:
            process = subprocess.Popen(
                command,
                env=self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(self.output())

    def run(self, *command):
        """Returns the exit status."""
        with self.started(*command) as process:
            return process.wait(TIMEOUT_SECONDS)

    def report_of(self, program, *arguments):
        """Runs one of the Python programs, which must succeed, and returns its report."""
        assert self.run("python", PROGRAMS / program, *arguments) == 0
        return self.report()

    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    def output(self):
        return self._log.read_text()

    def jobs(self):
        """Returns Refab's records of the jobs that the tool has submitted."""
        return [job for job in self.cluster.client.jobs() if job.id not in self._earlier_ids]

    def ended_jobs(self):
        """A tool often has its result a moment before the job ends, so this waits for the jobs first."""
        wait_until(lambda: all(job.state in ENDED for job in self.jobs()), "the tool's jobs to end")
        return self.jobs()

    def cancel_remaining_jobs(self):
        for job in self.jobs():
            if job.state not in ENDED:
                self.cluster.refab("cancel", job.id, check=False)
