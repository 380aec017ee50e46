"""Pilots as processes of the provisioner's machine."""

import os
import subprocess
import threading
from contextlib import suppress

import psutil

from refab_common.contracts.pools import PILOT_MARK
from refab_common.errors import BadInput
from refab_provisioner.provider import SCRIPT_NAME, Listing, Provider, Request, public_environment

GRACE_SECONDS = 20


class LocalProvider(Provider):
    def check(self) -> None:
        if self.pool.options:
            raise BadInput("the local provider has no options")
        if self.pool.gpus:
            raise BadInput("local workers would share this machine's GPUs unawares; give those to a node instead")

    def submit(self, request: Request) -> None:
        # `refab down` finds a local cluster's processes by its mark.
        inherited = {name: os.environ[name] for name in os.environ.keys() & {"REFAB_LOCAL_CLUSTER"}}
        own = {PILOT_MARK: request.name, "TMPDIR": str(request.script.parent), "CUDA_VISIBLE_DEVICES": ""}
        process = subprocess.Popen(
            ["sh", request.script],
            env=public_environment() | inherited | own,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        threading.Thread(target=process.wait, daemon=True).start()

    def list(self) -> Listing:
        ended: Listing = {folder.name: ("ended", "") for folder in self.folder.glob("*")}
        # Launchers and jobs outlive a killed worker, and are not a sign that their pilot lives.
        return ended | {name: ("running", "") for name, process in _marked() if self._is_script(name, process)}

    def _is_script(self, name: str, process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.cmdline() == ["sh", str(self.folder / name / SCRIPT_NAME)]
        return False

    def cancel(self, name: str) -> None:
        processes = list({process for marked, process in _marked() if marked == name})
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.Error):
                    end(process)
            processes = psutil.wait_procs(processes, GRACE_SECONDS)[1]


def _marked() -> list[tuple[str, psutil.Process]]:
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if name := (process := psutil.Process(pid)).environ().get(PILOT_MARK):
                # A worker that is not root hides its environment.
                found += [(name, one) for one in (process, *process.children())]
    return found
