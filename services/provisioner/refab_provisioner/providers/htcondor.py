"""A provider that submits pilots as HTCondor jobs. Each option is a line of the submit file, such as `requirements`."""

import re
from math import ceil

from refab_common.errors import BadInput
from refab_common.units import MIB
from refab_provisioner.domain.records import SiteState
from refab_provisioner.provider import Listing, Provider, Request, SiteError, run

RESERVED_OPTIONS = (
    "executable",
    "arguments",
    "initialdir",
    "output",
    "error",
    "queue",
    "request_cpus",
    "request_memory",
)
"""Refab sets these lines of the submit file itself."""
STATES: dict[str, SiteState] = {"1": "queued", "3": "ended", "4": "ended", "5": "ended"}
"""The state for each code of HTCondor's JobStatus. All other codes mean running.

A held job (5) would wait for a person, so it counts as ended.
"""

OVERSTAY_SECONDS = 60
"""HTCondor stops a pilot that outlasts its wall time by this much."""


class HtcondorProvider(Provider):
    """The provider that uses HTCondor's commands. It finds its pilots by the job attribute `RefabPilot`."""

    programs = ("condor_submit", "condor_q", "condor_rm")
    tells_size = True

    def check(self) -> None:
        for key, value in self.pool.options.items():
            if not re.fullmatch(r"\+?[A-Za-z][\w.]*", key, re.ASCII) or re.search(r"[\r\n]|\\\s*$", value):
                raise BadInput(f"the option {key!r} is not one line of a submit file; write it like request_disk=10G")
            if key.lower() in RESERVED_OPTIONS or key.lower().endswith("refabpilot"):
                raise BadInput(f"a pool cannot set {key}; `refab pools add --help` shows what it can")
        if re.search(r"[\r\n]|\$\w*\(", str(self.folder)):
            raise BadInput(f"a submit file cannot name {str(self.folder)!r}; choose another --folder")

    def submit(self, request: Request) -> None:
        pool = self.pool
        lines = {
            "executable": "/bin/sh",
            "arguments": request.script.name,
            "initialdir": request.script.parent,
            "transfer_executable": "false",
            "should_transfer_files": "NO",
            "request_cpus": pool.cpus,
            "request_memory": ceil(pool.memory / MIB),
            "allowed_execute_duration": ceil(request.walltime) + OVERSTAY_SECONDS,
            "batch_name": request.name,
            "+RefabPilot": f'"{request.name}"',
        }
        if pool.gpus:
            lines["request_gpus"] = pool.gpus
        text = "".join(f"{key} = {value}\n" for key, value in (lines | pool.options).items())
        run("condor_submit", "-terse", "-", stdin=f"{text}queue\n")

    def list(self) -> Listing:
        listing: Listing = {}
        ours = ("-constraint", "RefabPilot =!= undefined")
        for line in run("condor_q", *ours, "-autoformat", "RefabPilot", "JobStatus", "HoldReason").splitlines():
            if len(words := line.split(" ", 2)) == 3:
                listing[words[0]] = (STATES.get(words[1], "running"), f"held: {words[2]}" if words[1] == "5" else "")
        return listing

    def cancel(self, name: str) -> None:
        try:
            run("condor_rm", "-constraint", f'RefabPilot == "{name}"')
        except SiteError as error:
            # It says this when nothing matches, but also when it may not remove what does.
            if "find/remove all jobs" not in str(error) or self.list().get(name, ("ended",))[0] != "ended":
                raise
