"""Uses Parsl in the way that the first argument names, and writes what Parsl reported to report.json."""

import json
import sys
from pathlib import Path

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


class FastPollingProvider(SlurmProvider):
    status_polling_interval = 1  # Parsl has no setting for this, and polls once a minute.


def load(**options):
    parsl.set_file_logger("parsl.log")
    provider = FastPollingProvider(walltime="00:10:00", mem_per_node=2, launcher=SrunLauncher(), **options)
    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
    return parsl.load(parsl.Config(executors=[executor], strategy_period=0.5, usage_tracking=0))


@parsl.python_app
def meet_the_other_node():
    """Returns only when two workers are running this at once."""
    import os
    import time
    from pathlib import Path

    Path(f"arrived.{os.environ['REFAB_NODE']}").touch()
    while len(list(Path().glob("arrived.*"))) < 2:
        time.sleep(0.05)
    return os.environ["REFAB_NODE"], os.environ["SLURM_JOB_ID"]


@parsl.python_app
def square(number):
    return number**2


@parsl.python_app
def total(inputs):
    return sum(inputs)


@parsl.bash_app
def exit_with_three():
    return "exit 3"


def two_nodes():
    with load(nodes_per_block=2):
        meetings = [meet_the_other_node(), meet_the_other_node()]
        return {
            "workers": sorted(meeting.result() for meeting in meetings),
            "sum": total(inputs=[square(number) for number in range(20)]).result(),
            "exit_code": exit_with_three().exception().exitcode,
        }


def failed_block():
    with load(worker_init="echo there is no such module >&2; exit 7"):
        return str(square(2).exception())


if __name__ == "__main__":
    Path("report.json").write_text(json.dumps(globals()[sys.argv[1]]()))
