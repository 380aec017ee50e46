"""Checks a schedule file against its cluster and jobs. It shares no code with the product, so as to share no fault."""

import json
from collections import defaultdict
from pathlib import Path

import yaml

TOLERANCE = 1e-6


def check_schedule(cluster: Path, jobs: Path, schedule: Path) -> dict[str, float]:
    """Returns the summary's figures, worked out again. Every job must have run."""
    config = yaml.safe_load(cluster.read_text())
    images = {image["name"]: image for image in config.get("images", [])}
    nodes = {node["name"]: node for node in config["nodes"]}
    workload = {str(job["id"]): job for job in _read_lines(jobs)}
    entries = _read_lines(schedule)
    runs = [entry | {"asked": workload[entry["job"]]} for entry in entries if entry["kind"] == "run"]
    loads = [entry for entry in entries if entry["kind"] == "load"]

    assert sorted(run["job"] for run in runs) == sorted(workload), "every job must run exactly once"
    for run in runs:
        assert run["start"] >= run["asked"]["submit"], f"job {run['job']} starts before it is submitted"
        assert abs(run["end"] - run["start"] - run["asked"]["runtime"]) < TOLERANCE, f"job {run['job']} is cut or long"
    for name, node in nodes.items():
        for run, together in _overlaps([run for run in runs if run["node"] == name]):
            used = sum(other["asked"].get("cpus", 1) for other in together)
            assert used <= node["cpus"] + TOLERANCE, f"job {run['job']} overfills the CPUs of {name}"

    by_region = defaultdict(list)
    for entry in [*loads, *(run for run in runs if run["asked"].get("function"))]:
        by_region[entry["node"], entry["device"], entry["region"]].append(entry)
    for (node, name, region), held in by_region.items():
        device = {device["name"]: device for device in nodes[node].get("devices", [])}.get(name)
        assert device, f"{node} has no device {name}"
        assert 0 <= region < device.get("regions", 1), f"{node}/{name} has no region {region}"
        _check_region(device, images, held)

    waits = sorted(run["start"] - run["asked"]["submit"] for run in runs)
    return {
        "jobs": len(runs),
        "mean_wait": sum(waits) / len(waits),
        "p99_wait": waits[int(0.99 * len(waits))],
        "longest_wait": waits[-1],
        "loads": len(loads),
        "makespan": max(run["end"] for run in runs) - min(job["submit"] for job in workload.values()),
    }


def _check_region(device, images, entries):
    image = images.get(device.get("loaded"))
    for entry, together in _overlaps(entries):
        if entry["kind"] == "load":
            assert len(together) == 1, f"a load at {entry['start']} begins while its region is in use"
            assert not device.get("fixed"), f"the fixed device {device['name']} is loaded"
            assert images[entry["image"]]["type"] == device["type"], f"{entry['image']} does not fit its device"
            assert abs(entry["end"] - entry["start"] - _load_time(device)) < TOLERANCE, "a load takes the wrong time"
            image = None if entry.get("failed") else images[entry["image"]]
            continue
        job, function = entry["job"], entry["asked"]["function"]
        assert all(other["kind"] == "run" for other in together), f"job {job} starts during a load"
        offered = image["functions"].get(function, 0) if image else 0
        assert offered, f"job {job} runs where {function} is not loaded"
        used = sum(other["asked"]["function"] == function for other in together)
        assert used <= offered, f"job {job} shares an instance of {function}"


def _overlaps(entries):
    """Each entry in the order of starting, with all that are under way then, itself included."""
    together = []
    for entry in sorted(entries, key=lambda entry: (entry["start"], entry["end"])):
        together = [other for other in together if other["end"] > entry["start"]] + [entry]
        yield entry, together


def _load_time(device):
    text = str(device.get("load_time", 0))
    return float(text[:-2]) / 1000 if text.endswith("ms") else float(text.removesuffix("s"))


def _read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
