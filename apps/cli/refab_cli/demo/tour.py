"""Runs `refab demo`: it starts a cluster, runs the jobs, checks their results and prints a report."""

import gzip
import hashlib
import os
import sys
import sysconfig
import zlib
from pathlib import Path
from typing import Any

from refab import Client, Job, RefabError
from refab_cli.demo.story import story_rows
from refab_cli.output import format_functions, notice, print_json, print_table, say, to_json
from refab_common.units import format_size
from refab_ops.local_cluster.temporary import throwaway_cluster

FILES = 8
JOBS_TIMEOUT_SECONDS = 120


def run_demo(json: bool) -> None:
    notice("Starting a throwaway cluster...")
    with throwaway_cluster(Path(__file__).with_name("cluster.yaml")) as (client, folder):
        results = folder / "results"
        results.mkdir()
        tell_user = notice if json else say
        files = _largest_sources()
        (image,) = client.images()
        tell_user(f"{len(client.devices())} emulated FPGAs, all blank. One image: {format_functions(image.functions)}.")
        tell_user(f"Compressing and hashing the {len(files)} largest files of Python's standard library.\n")
        outcomes = _run_jobs(client, files, results)
        events = list(client.events())

    (folder / "events.jsonl").write_text("".join(f"{to_json(event)}\n" for event in events))
    if json:
        story = [{"after": after, "type": kind, "text": text} for after, kind, text in story_rows(events)]
        print_json({"folder": str(folder), "story": story, "jobs": outcomes})
    else:
        _report(folder, events, outcomes)
    if wrong := [outcome["id"] for outcome in outcomes if not outcome["correct"]]:
        raise RefabError(f"no correct result from job {', '.join(wrong)}; the cluster's logs are in {folder}/home/logs")


def _largest_sources() -> list[Path]:
    sources = Path(sysconfig.get_path("stdlib")).glob("*.py")
    return sorted(sources, key=lambda path: path.stat().st_size, reverse=True)[:FILES]


def _run_jobs(client: Client, files: list[Path], results: Path) -> list[dict[str, Any]]:
    command: list[str | Path] = [sys.executable, "-m", "refab_cli.demo.job", results, *files]
    arrays = [
        client.submit(command, name=function, function=function, array=range(len(files)), folder=results).id
        for function in ("gzip", "sha256")
    ]
    client.wait(*arrays, timeout=JOBS_TIMEOUT_SECONDS)
    return [
        _outcome(client, job, source, results)
        for array in arrays
        for job, source in zip(client.jobs(array), files, strict=True)
    ]


def _outcome(client: Client, job: Job, source: Path, results: Path) -> dict[str, Any]:
    (function,) = job.spec.functions
    return {
        "id": job.id,
        "function": function,
        "file": str(source),
        "node": job.attempts[-1].node if job.attempts else None,
        "state": job.state,
        "peak_memory_bytes": job.peak_memory_bytes,
        "correct": job.state == "succeeded" and _is_correct(function, source, results / f"{source.name}.{function}"),
        "log": next((piece.path for piece in client.log_pieces(job.id)), None),
    }


def _is_correct(function: str, source: Path, result: Path) -> bool:
    try:
        if function == "gzip":
            return gzip.decompress(result.read_bytes()) == source.read_bytes()
        return result.read_bytes() == hashlib.sha256(source.read_bytes()).hexdigest().encode()
    except (OSError, EOFError, zlib.error):
        return False


def _report(folder: Path, events: list[dict[str, Any]], outcomes: list[dict[str, Any]]) -> None:
    print_table(["AFTER", "EVENT", "WHAT HAPPENED"], story_rows(events), wrap=["WHAT HAPPENED"])
    say()
    rows = []
    for job in outcomes:
        peak = job["peak_memory_bytes"] and format_size(job["peak_memory_bytes"])
        result = "correct" if job["correct"] else "WRONG"
        rows.append((job["id"], job["function"], Path(job["file"]).name, job["node"], job["state"], peak, result))
    print_table(["JOB", "FUNCTION", "FILE", "NODE", "STATE", "PEAK MEMORY", "RESULT"], rows, wrap=["FILE"])
    say(f"\n{sum(job['correct'] for job in outcomes)} of {len(outcomes)} results agree with Python's gzip and hashlib.")
    say("The cluster has stopped. It left these files:")
    if logs := [job["log"] for job in outcomes if job["log"]]:
        say(f"  Job logs      {os.path.commonpath(logs)}")
    say(f"  Service logs  {folder / 'home' / 'logs'}")
    say(f"  Results       {folder / 'results'}")
    say(f"  Events        {folder / 'events.jsonl'}")
