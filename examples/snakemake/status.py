#!/usr/bin/env python3
"""Tells Snakemake how a job is doing, and tells the user where the log of a failed job is."""

import json
import subprocess
import sys

UNREACHABLE = 3
WORDS = {"succeeded": "success", "failed": "failed", "cancelled": "failed"}

shown = subprocess.run(["refab", "show", sys.argv[1], "--json"], stdout=subprocess.PIPE, text=True)
if shown.returncode:
    # Jobs go on while the cluster's services are away.
    print("running" if shown.returncode == UNREACHABLE else "failed")
    sys.exit()

job = json.loads(shown.stdout)
status = WORDS.get(job["state"], "running")
if status == "failed":
    # Snakemake reads only stdout, so stderr reaches the user.
    reason = job["reason"]["message"] if job["reason"] else job["state"]
    print(f"Rule {job['name']} did not succeed as Refab job {job['id']}: {reason}", file=sys.stderr)
    print(f"Read its log with `refab logs {job['id']} --stderr`, or ask `refab why {job['id']}`.", file=sys.stderr)
print(status)
