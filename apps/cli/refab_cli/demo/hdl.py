"""`make demo-hdl`: takes the designs in a folder such as examples/hdl from Verilog to checked results."""

import sys
import time
from pathlib import Path

from refab import Client, Job, RefabError
from refab_cli.demo.story import story_rows
from refab_cli.output import notice, print_table, say, to_json
from refab_common.contracts.image_builds import BUILD_FAILED, NO_BUILD_TOOLS
from refab_common.units import plural
from refab_ops.local_cluster.temporary import throwaway_cluster

TIMEOUT_SECONDS = 600


def run_demo(examples: Path) -> None:
    notice("Starting a throwaway cluster...")
    with throwaway_cluster(examples / "cluster.yaml") as (client, folder):
        regions = sum(len(device.regions) for device in client.devices())
        functions = {
            function: f"{image.name} is built with the recipe {image.build.recipe}"
            for image in client.images()
            if image.build
            for function in image.functions
        }
        say(f"{plural(regions, 'simulated region')} and {plural(len(functions), 'design')}, none of them built yet.")
        say(f"The image {', and '.join(functions.values())}.\n")
        jobs = [_run(client, function, examples) for function in functions]
        outputs = [client.logs(job.id) + client.logs(job.id, stderr=True) for job in jobs]
        events = list(client.events())

    (folder / "events.jsonl").write_text("".join(f"{to_json(event)}\n" for event in events))
    print_table(["AFTER", "EVENT", "WHAT HAPPENED"], story_rows(events, "simulated"), wrap=["WHAT HAPPENED"])
    say()
    for job, output in zip(jobs, outputs, strict=True):
        say(f"Job {job.id} {job.state}: {output.decode(errors='replace').strip()}")
    say(f"\nThe cluster has stopped. Its events and logs are in {folder}.")
    if failed := [job.id for job in jobs if job.state != "succeeded"]:
        raise RefabError(f"no correct result from job {', '.join(failed)}")


def _run(client: Client, function: str, examples: Path) -> Job:
    """Sends the design's own source through the design, and has the job compare the result with Python's."""
    command = [sys.executable, "check.py", function, f"{function}.v"]
    job = client.submit(command, name=function, function=function, folder=examples).id
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not client.wait(job, timeout=1).settled:
        why = client.why(job)
        if why.code in (BUILD_FAILED, NO_BUILD_TOOLS) or time.monotonic() > deadline:
            raise RefabError(f"job {job} did not run: {why.message}")
    return client.job(job)


if __name__ == "__main__":
    try:
        run_demo(Path(sys.argv[1]).absolute())
    except RefabError as error:
        sys.exit(f"error: {error}")
