"""What software the node has, and the command that runs a job within a conda environment or a container."""

import platform

from refab_common.contracts.jobs import Program
from refab_common.errors import BadInput
from refab_worker.sandbox import Home


class Software:
    def __init__(self, runtime: str | None) -> None:
        pass

    def labels(self) -> dict[str, str]:
        library, version = platform.libc_ver()
        return {"arch": platform.machine(), "os": platform.system().lower()} | ({library: version} if library else {})

    def wrap(self, program: Program, home: Home) -> Program:
        if program.staged and (program.staged.conda or program.staged.container):
            raise BadInput("this node has no such runtime")
        return program
