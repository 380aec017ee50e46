"""Summaries are worked out again from the input and the schedule file, with none of the product's code."""

import csv
import json
import random
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest

from refab_common.errors import BadInput
from support.shared import shared_path

NODES = "sn,cpu_milli,memory_mib,gpu,model\n"
PODS = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"
SCHEDULE = ("--json", "--schedule", "schedule")


def runs():
    return {run["job"]: run for run in map(json.loads, Path("schedule").read_text().splitlines())}


def made_up_log():
    dice, lines, now = random.Random(1), ["; MaxProcs: 16"], 0
    for id in range(1, 201):
        now += dice.choice([0, 5, 60, 300])
        runtime, limit, size = map(dice.choice, ([0, 3, 90, 900], [60, 600, 3600], [1, 2, 7, 16, 17]))
        lines.append(f"{id} {now} 0 {runtime} {size} -1 -1 {size} {limit} -1 1 {id % 4} 1 -1 -1 -1 -1 -1")
    return "\n".join(lines), 16


def real_log():
    return "\n".join(shared_path("data/traces/swf/KTH-SP2-1996.swf").read_text().splitlines()[:800]), 100


@pytest.mark.parametrize("source", [made_up_log, real_log])
def test_a_logs_summary_follows_from_its_schedule(refab_simulate, source):
    log, processors = source()
    summary = json.loads(refab_simulate(None, log, *SCHEDULE).stdout)

    records = [[0, *map(float, line.split())] for line in log.splitlines() if not line.startswith(";")]
    kept = [field for field in records if 0 < max(field[5], field[8]) <= processors and min(field[4], field[9]) > 0]
    schedule, waits, slowdowns, changes, area = runs(), [], [], Counter(), 0
    assert len(Path("schedule").read_text().splitlines()) == len(kept)
    for field in kept:
        run, runtime, size = schedule[f"{field[1]:.0f}"], min(field[4], field[9]), field[8 if field[8] > 0 else 5]
        assert run["end"] - run["start"] == pytest.approx(runtime)
        waits.append(run["start"] - field[2])
        slowdowns.append(max(1, (waits[-1] + runtime) / max(runtime, 10)))
        changes.update({run["start"]: size, run["end"]: -size})
        area += size * runtime
    assert max(sum(size for time, size in changes.items() if time <= now) for now in changes) <= processors
    assert min(waits) == 0 < max(waits)
    makespan = max(changes) - min(field[2] for field in kept)
    expected = {
        "jobs": len(kept),
        "mean_wait": fmean(waits),
        "longest_wait": max(waits),
        "mean_bounded_slowdown": fmean(slowdowns),
        "cpu_utilisation": 100 * area / processors / makespan,
        "makespan": makespan,
    }
    assert {key: summary[key] for key in expected} == pytest.approx(expected)


def made_up_lists():
    dice = random.Random(1)
    nodes = [f"n{at},32000,65536,{dice.choice([2, 4])},{dice.choice(['T4', 'P100'])}\n" for at in range(12)]
    gpus = ["0,0,", "1,230,", "1,470,T4", "1,650,", "1,1000,P100|T4", "2,1000,P100", "4,1000,"]
    pods = [f"p{at},{dice.choice([1000, 6000])},{dice.choice([0, 8192])},{dice.choice(gpus)}\n" for at in range(70)]
    return NODES + "".join(nodes), PODS + "".join(pods)


def real_lists():
    folder = shared_path("data/traces/alibaba-gpu-2023")
    nodes, pods = (
        (folder / f"openb_{name}.csv").read_text().splitlines(keepends=True)
        for name in ("node_list_gpu_node", "pod_list_gpuspec33")
    )
    return "".join(nodes[::30]), "".join(pods[::20])


@pytest.mark.parametrize("source", [made_up_lists, real_lists])
def test_a_fill_drops_only_what_does_not_fit_and_its_summary_follows(refab_simulate, source):
    nodes, pods = source()
    result = refab_simulate(nodes, pods, "--fill", *SCHEDULE)

    free = {
        node["sn"]: {key: int(node[key]) for key in ("cpu_milli", "memory_mib")}
        | {"model": node["model"], "gpus": [1000] * int(node["gpu"])}
        for node in csv.DictReader(nodes.splitlines())
    }
    capacity, schedule = sum(sum(node["gpus"]) for node in free.values()), runs()
    asked, allocated, samples, started = 0, 0, [], []
    for pod in csv.DictReader(pods.splitlines()):
        count, share = int(pod["num_gpu"]), int(pod["gpu_milli"])
        fitting = [
            name
            for name, node in free.items()
            if all(node[key] >= int(pod[key]) for key in ("cpu_milli", "memory_mib"))
            and sum(left >= share for left in node["gpus"]) >= count
            and node["model"] in (pod["gpu_spec"] or node["model"]).split("|")
        ]
        assert bool(fitting) == (pod["name"] in schedule), pod
        if run := schedule.get(pod["name"]):
            assert (run["node"] in fitting, len(run["gpus"]), run["end"]) == (True, count, None)
            node = free[run["node"]]
            node.update({key: node[key] - int(pod[key]) for key in ("cpu_milli", "memory_mib")})
            for index in run["gpus"]:
                node["gpus"][index] -= share
                assert node["gpus"][index] >= 0
            allocated += count * share
            started.append(pod["name"])
        asked += count * share
        samples.append((round(100 * asked / capacity), 100 * allocated / capacity))

    summary = json.loads(result.stdout)
    assert (result.exit_code, list(schedule)) == (0, started)
    assert summary["dropped"] == len(samples) - len(started) > 0
    assert summary["gpu_allocation"] == pytest.approx(fmean(got for at, got in samples if at == samples[-1][0]))
    assert summary["final_gpu_allocation"] == pytest.approx(samples[-1][1])


def test_in_a_fill_nothing_ends_waits_evicts_or_reserves(refab_simulate):
    jobs = [
        {"id": "first", "submit": 9, "cpus": 3, "time_limit": 1},
        {"id": "urgent", "submit": 0, "cpus": 4, "priority": 100},
        {"id": "loaded", "submit": 5, "cpus": 0.5, "function": "gzip"},
        {"id": "no instance", "submit": 5, "cpus": 0.5, "function": "gzip"},
        {"id": "last", "submit": 1, "cpus": 0.5},
    ]
    cluster = """
      nodes: [{name: n1, cpus: 4, memory: 1G, devices: [{name: d, driver: emulated, type: emu, load_time: 2s}]}]
      images: [{name: zip, type: emu, functions: {gzip: 1}}]
    """
    refab_simulate(cluster, [job | {"runtime": 1} for job in jobs], "--fill", *SCHEDULE)

    entries = map(json.loads, Path("schedule").read_text().splitlines())
    ends = [(entry["job"], entry["end"]) for entry in entries if entry["kind"] == "run"]
    assert ends == [("first", None), ("loaded", None), ("last", None)]


@pytest.mark.parametrize(("demand", "jobs"), [("130%", 26), ("25%", 5)])
def test_a_list_is_padded_or_trimmed_to_the_demand(refab_simulate, demand, jobs):
    pods = PODS + "".join(f"p{at},100,1,1,500,\n" for at in range(10))
    result = refab_simulate(NODES + "n,64000,1024,10,T4", pods, "--fill", "--demand", demand, *SCHEDULE)

    summary = json.loads(result.stdout)
    assert (summary["jobs"], summary["gpu_demand"], summary["started"]) == (jobs, 5 * jobs, min(jobs, 20))
    assert {job.partition("#")[0] for job in runs()} <= {f"p{at}" for at in range(10)}


def test_seeds_are_repeatable_and_averaged(refab_simulate):
    options = (*made_up_lists(), "--fill", "--demand", "130%", "--json")
    both, second = (json.loads(refab_simulate(*options, *more).stdout) for more in (["--seeds", "2"], ["--seed", "43"]))

    assert [run["seed"] for run in both["runs"]] == [42, 43]
    assert both["runs"][1] == second["runs"][0] != both["runs"][0] | {"seed": 43}
    assert both["gpu_allocation"] == pytest.approx(fmean(run["gpu_allocation"] for run in both["runs"]))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ([], "has no times, so it can only fill a cluster"),
        (["--demand", "130%"], "arrange the jobs for --fill"),
        (["--fill", "--demand", "1.3"], "write it like 130%"),
        (["--fill", "--seeds", "2", "--schedule", "out"], "--schedule holds one run"),
        (["--fill", "--report", "out", "--schedule", "out"], "out: is an input or another output"),
    ],
)
def test_options_that_do_not_go_together_are_refused(refab_simulate, options, complaint):
    with pytest.raises(BadInput, match=complaint):
        refab_simulate(*made_up_lists(), *options)
