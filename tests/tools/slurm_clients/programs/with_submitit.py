"""Uses submitit in the way that the first argument names, and writes what submitit reported to report.json."""

import json
import os
import sys
import time
from pathlib import Path

import submitit


def make_executor(**parameters):
    executor = submitit.AutoExecutor(folder="logs")
    executor.update_parameters(**{"timeout_min": 30, "mem_gb": 1} | parameters)
    return executor


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.05)


def final_state(job):
    while not job.watcher.is_done(job.job_id, mode="force"):
        time.sleep(0.2)
    return job.state


def outcome(job):
    state = final_state(job)
    error = job.exception()
    return {
        "id": job.job_id,
        "state": state,
        "error": error and str(error),
        "results": None if error else job.results(),
    }


def divide_sixty(divisor):
    return 60 // divisor, os.environ["REFAB_JOB_ID"]


def array():
    jobs = make_executor(slurm_array_parallelism=2).map_array(divide_sixty, [4, 0, 5])
    return [outcome(job) for job in jobs]


def describe_task():
    job = submitit.JobEnvironment()
    print(f"this is rank {job.global_rank}")
    return job.global_rank, job.local_rank, job.node, job.num_tasks, len(job.hostnames), os.environ["REFAB_NODE"]


def tasks():
    job = make_executor(nodes=2, tasks_per_node=2).submit(describe_task)
    return outcome(job) | {"logs": [job.task(rank).stdout() for rank in range(4)]}


class Training(submitit.helpers.Checkpointable):
    """The first run waits to be interrupted. Only a run that has got its state from a checkpoint can finish."""

    def __init__(self):
        self.runs = []

    def __call__(self, name):
        self.runs.append(int(os.environ.get("SLURM_RESTART_COUNT", 0)))
        print(f"run {len(self.runs)} has started", flush=True)
        if len(self.runs) == 1:
            Path(name).touch()
            time.sleep(200)
        return self.runs


def signal_in_array():
    executor = make_executor()
    with executor.batch():
        jobs = [executor.submit(Training(), "started"), executor.submit(wait_for_file, "resumed")]
    wait_for_file("started")
    jobs[0]._interrupt()  # submitit has this method for tests. It sends the signals of a preemption with scancel.
    report = outcome(jobs[0]) | {"log": jobs[0].stdout()}
    Path("resumed").touch()
    return report


def training():
    job = make_executor().submit(Training(), "started")
    return outcome(job) | {"log": job.stdout()}


def time_limit():
    # The shortest time limit is a minute. The signal comes 15 seconds after the start, when Python is surely ready.
    job = make_executor(timeout_min=1, slurm_signal_delay_s=45).submit(Training(), "started")
    return outcome(job) | {"log": job.stdout()}


def sleep_until_cancelled():
    Path("started").touch()
    time.sleep(200)


def cancel():
    job = make_executor().submit(sleep_until_cancelled)
    wait_for_file("started")
    job.cancel()
    return final_state(job)


if __name__ == "__main__":
    Path("report.json").write_text(json.dumps(globals()[sys.argv[1]]()))
