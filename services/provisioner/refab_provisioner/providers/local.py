"""A provider that runs pilots as processes on the provisioner's own machine."""

import os
import subprocess
import threading
from contextlib import suppress

import psutil

from refab_common.contracts.pools import PILOT_MARK
from refab_common.errors import BadInput
from refab_common.system.processes import LOCAL_CLUSTER_MARK
from refab_provisioner.provider import SCRIPT_NAME, Listing, Provider, Request, public_environment

GRACE_SECONDS = 20


class LocalProvider(Provider):
    """The provider that starts each pilot's script with `sh`. It finds them by a variable in their environment."""

    def check(self) -> None:
        if self.pool.options:
            raise BadInput("the local provider has no options")
        if self.pool.gpus:
            raise BadInput("local workers would share this machine's GPUs unawares; give those to a node instead")

    def submit(self, request: Request) -> None:
        own = {PILOT_MARK: request.name, "TMPDIR": str(request.script.parent), "CUDA_VISIBLE_DEVICES": ""}
        if LOCAL_CLUSTER_MARK in os.environ:  # `refab down` finds a local cluster's processes by this variable.
            own[LOCAL_CLUSTER_MARK] = os.environ[LOCAL_CLUSTER_MARK]
        process = subprocess.Popen(
            ["sh", request.script],
            env=public_environment() | own,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        threading.Thread(target=process.wait, daemon=True).start()

    def list(self) -> Listing:
        ended: Listing = {folder.name: ("ended", "") for folder in self.folder.glob("*")}
        # Launchers and jobs outlive a killed worker, and are not a sign that their pilot lives.
        return ended | {name: ("running", "") for name, process in _pilot_processes() if self._is_script(name, process)}

    def _is_script(self, name: str, process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.cmdline() == ["sh", str(self.folder / name / SCRIPT_NAME)]
        return False

    def cancel(self, name: str) -> None:
        processes = list({process for pilot, process in _pilot_processes() if pilot == name})
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.Error):
                    end(process)
            processes = psutil.wait_procs(processes, GRACE_SECONDS)[1]


def _pilot_processes() -> list[tuple[str, psutil.Process]]:
    """Each process that belongs to a pilot, with the pilot's name."""
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if name := (process := psutil.Process(pid)).environ().get(PILOT_MARK):
                # Children are included, because a worker that is not root hides its environment.
                found += [(name, one) for one in (process, *process.children())]
    return found
