"""A provider for any batch system: the operator gives three lines of shell, which read `PILOT_*` variables."""

from math import ceil
from typing import cast, get_args

from refab_common.errors import BadInput
from refab_common.units import MIB
from refab_provisioner.domain.records import SiteState
from refab_provisioner.provider import Listing, Provider, Request, SiteError, run

COMMANDS = ("submit", "list", "cancel")


class CommandProvider(Provider):
    """Runs the pool's options `submit`, `list` and `cancel` with `sh`."""

    spans_nodes = True

    def check(self) -> None:
        if self.pool.options.keys() != set(COMMANDS) or not all(self.pool.options.values()):
            raise BadInput("the command provider takes three options: submit=..., list=... and cancel=...")

    def _run(self, command: str, **values: object) -> str:
        variables = {f"PILOT_{name.upper()}": str(value) for name, value in values.items()}
        return run("sh", "-c", self.pool.options[command], variables=variables)

    def submit(self, request: Request) -> None:
        pool = self.pool
        size = {"nodes": request.nodes, "cpus": pool.cpus, "memory_mib": ceil(pool.memory / MIB), "gpus": pool.gpus}
        self._run("submit", name=request.name, script=request.script, seconds=ceil(request.walltime), **size)

    def list(self) -> Listing:
        listing: Listing = {}
        for words in filter(None, map(str.split, self._run("list").splitlines())):
            if len(words) < 2 or words[1] not in get_args(SiteState):
                raise SiteError(f"the list command printed {' '.join(words)[:200]!r}, not NAME queued|running|ended")
            listing[words[0]] = (cast(SiteState, words[1]), " ".join(words[2:]))
        return listing

    def cancel(self, name: str) -> None:
        self._run("cancel", name=name)
