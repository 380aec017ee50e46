"""Runs many fault simulations on the services' cores, in memory and in parallel."""

import os
import traceback
from concurrent.futures import ProcessPoolExecutor

from support.in_memory.fault_simulation import check_random_faults


def _problem(seed):
    try:
        check_random_faults(seed)
    except Exception:
        return traceback.format_exc(limit=-3)
    return None


def run_simulations(seeds, parallel):
    failed = []
    with ProcessPoolExecutor(parallel or len(os.sched_getaffinity(0))) as pool:
        for done, (seed, problem) in enumerate(zip(seeds, pool.map(_problem, seeds, chunksize=5), strict=True), 1):
            if problem:
                failed.append(seed)
                print(
                    f"seed {seed} FAILED\n{problem}Run it again with: make chaos ARGS='--cores --seed {seed} --count 1'"
                )
            if problem or done % 250 == 0 or done == len(seeds):
                print(f"{done - len(failed)} of {done} schedules are clean", flush=True)
    return not failed
