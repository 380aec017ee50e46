"""`scontrol`, which shows and changes jobs and nodes."""

import sys
from urllib.parse import urlsplit

from refab_common.errors import BadInput, Unreachable
from refab_slurm.control.changes import JOB_ACTIONS, change_jobs, update
from refab_slurm.control.show import show
from refab_slurm.gateway import Gateway
from refab_slurm.options import SLURM_VERSION, OptionParser

HELP = """
Usage: scontrol [-o] COMMAND
  show job [ID], show node [HOSTS], show partition [NAME], show reservation [NAME], show config
  show hostnames [HOSTS]    write each host of a list on its own line
  show hostlist HOSTS       write hosts as a list with ranges
  hold IDS, release IDS     keep jobs from starting, or let them start
  requeue IDS               stop jobs and queue them again; requeuehold also holds them
  update JobId=ID KEY=VALUE...
                            change TimeLimit, JobName, Nice, StartTime, NumCPUs, MinMemoryNode and others
  update NodeName=HOSTS State=DRAIN|DOWN|RESUME [Reason=TEXT]
  ping                      say whether the cluster answers
  -o, --oneliner            print each record on one line
"""
PARSER = OptionParser("a|all d|details hide local M|clusters|cluster= o|oneliner Q|quiet v|verbose h|help", HELP)


def run(arguments: list[str]) -> int:
    line = PARSER.parse(arguments)
    if not line.words:
        raise BadInput(f"give a command, because Refab's scontrol has no interactive mode{HELP.rstrip()}")
    keyword, *words = line.words
    keyword = keyword.lower()
    if len(keyword) >= 3 and "show".startswith(keyword):
        return show(words, "oneliner" in line.options)
    if keyword in JOB_ACTIONS:
        return change_jobs(keyword, words)
    if keyword and "update".startswith(keyword):
        return update(words)
    if keyword == "ping":
        return _ping()
    if keyword == "version":
        print(f"slurm {SLURM_VERSION}")
        return 0
    print(f"invalid keyword: {keyword}; `scontrol --help` lists those that Refab has", file=sys.stderr)
    return 1


def _ping() -> int:
    gateway = Gateway()
    try:
        gateway.get("/status")
    except Unreachable:
        state = "DOWN"
    else:
        state = "UP"
    print(f"Slurmctld(primary) at {urlsplit(gateway.url).hostname} is {state}")
    return int(state == "DOWN")
