"""Uses dask-jobqueue in the way that the first argument names, and writes what Dask reported to report.json."""

import json
import os
import sys
import time
from pathlib import Path

from dask_jobqueue.slurm import SLURMCluster, SLURMRunner
from distributed import Client, KilledWorker

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def write_report(report):
    Path("report.json").write_text(json.dumps(report))


def sum_of_squares(client):
    return client.submit(sum, client.map(pow, range(100), [2] * 100)).result()


def variable_of_workers(client, name):
    return sorted(client.run(os.getenv, name).values())


def make_cluster(**options):
    return SLURMCluster(
        cores=1,
        memory="1GB",
        walltime="00:10:00",
        nanny=False,
        log_directory="logs",
        scheduler_options=LOOPBACK | {"allowed_failures": 0},
        worker_extra_args=["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"],
        **options,
    )


def cluster():
    with make_cluster() as workers, Client(workers) as client:
        workers.scale(jobs=2)
        client.wait_for_workers(2)
        report = {"sum": sum_of_squares(client), "jobs": variable_of_workers(client, "REFAB_JOB_ID")}
        report["error"] = type(client.submit(divmod, 1, 0).exception()).__name__
        try:
            client.submit(os._exit, 7).result()
        except KilledWorker:
            report["killed_worker"] = True
        # Closing the cluster would cancel the job of the killed worker, if that job had not ended yet.
        while not Path("may-close").exists():
            time.sleep(0.05)
        write_report(report)


def held_jobs():
    make_cluster(n_workers=2, job_extra_directives=["--hold"]).close()


def runner():
    options = {"scheduler_options": dict(LOOPBACK), "worker_options": dict(LOOPBACK)}
    with SLURMRunner(**options) as tasks, Client(tasks) as client:
        client.wait_for_workers(2)
        write_report({"sum": sum_of_squares(client), "ranks": variable_of_workers(client, "SLURM_PROCID")})


if __name__ == "__main__":
    globals()[sys.argv[1]]()
