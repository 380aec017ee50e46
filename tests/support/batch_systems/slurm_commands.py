"""Runs Slurm's commands, whether they are Refab's or the real ones."""

import os
import subprocess

from support.waiting import wait_until


class SlurmCommands:
    """Runs shell lines in one folder, with the given variables on top of this process's own."""

    def __init__(self, env, folder):
        self.env = os.environ | env
        self.folder = folder

    @classmethod
    def of_refab(cls, cluster, folder):
        """Refab's commands for a local cluster. The PATH has neither Refab's environment nor a real Slurm."""
        programs = cluster.refab("slurm-path").stdout.strip()
        return cls(cluster.env | {"PATH": f"{programs}:/usr/bin:/bin"}, folder)

    def run(self, line, stdin=""):
        command = ["bash", "-c", line]
        return subprocess.run(
            command, env=self.env, cwd=self.folder, input=stdin, capture_output=True, text=True, timeout=120
        )

    def output(self, line, stdin=""):
        """Returns what a line prints, which must succeed."""
        done = self.run(line, stdin)
        assert done.returncode == 0, f"{line} exited with {done.returncode}:\n{done.stderr}"
        return done.stdout

    def submit(self, options, stdin=""):
        return self.output(f"sbatch --parsable {options}", stdin).strip()

    def await_output(self, line, expected):
        wait_until(lambda: self.output(line) == expected, f"`{line}` to print {expected!r}")
