"""`slurmstepd COMMAND...` is what a worker runs on each node of a job that has several. Users never call it.

`slurmstepd --hold` is the script of a job that `salloc` has asked for.
"""

import os
import signal

from refab_common.errors import Refused
from refab_slurm.steps.daemon import StepDaemon
from refab_slurm.steps.holder import hold_allocation
from refab_slurm.steps.nodes import own_environment
from refab_slurm.steps.signal_pipe import ALL_SIGNALS


def run(arguments: list[str]) -> int:
    environment = own_environment()
    if arguments == ["--hold"] and "REFAB_TASKS" in environment:
        return hold_allocation(environment)
    if not (arguments and {"REFAB_TASKS", "REFAB_STEP_SECRET"} <= environment.keys()):
        raise Refused("only a worker starts this program, for a batch script on several nodes")
    daemon = StepDaemon(environment)
    if daemon.position:
        daemon.join_and_serve()
        return 0
    daemon.gather_nodes()
    daemon.serve_in_background()
    for number in ALL_SIGNALS:  # Python ignores SIGPIPE, and the script would inherit that.
        signal.signal(number, signal.SIG_DFL)
    # The script takes this process's place, so that it is the job's main process for signals and the exit status.
    return os.execvpe(arguments[0], arguments, daemon.environment)
