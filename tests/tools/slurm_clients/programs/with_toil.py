"""A Toil workflow that divides 60 by each of the given divisors in a job of its own, and adds up the quotients."""

import json
import os
import time
from pathlib import Path

from toil.common import Toil
from toil.job import Job

RESOURCES = {"cores": 1, "memory": "700Mi", "disk": "1Mi"}


def divide_sixty(divisor):
    return 60 // divisor, os.environ["REFAB_JOB_ID"]


def sleep_until_cancelled(marker):
    marker.touch()
    time.sleep(200)


def add_up(results):
    return {"sum": sum(quotient for quotient, _ in results), "jobs": [job for _, job in results]}


def fan_out(job, divisors):
    results = [job.addChildFn(divide_sixty, divisor, **RESOURCES).rv() for divisor in divisors]
    return job.addFollowOnFn(add_up, results, **RESOURCES).rv()


if __name__ == "__main__":
    parser = Job.Runner.getDefaultArgumentParser()
    parser.add_argument("--divisors", type=int, nargs="+")
    parser.add_argument("--sleep", type=Path, help="only create this file and sleep")
    options = parser.parse_args()
    if options.sleep:
        first_job = Job.wrapFn(sleep_until_cancelled, options.sleep, **RESOURCES)
    else:
        first_job = Job.wrapJobFn(fan_out, options.divisors, **RESOURCES)
    with Toil(options) as toil:
        # Toil's log server would listen on all addresses. Only an empty level for real-time logging turns it off.
        toil.options.realTimeLogging = True
        toil.options.logLevel = ""
        report = toil.start(first_job)
    Path("report.json").write_text(json.dumps(report))
