#!/usr/bin/env python3
"""Tells Snakemake how a job is doing."""

import json
import subprocess
import sys

UNREACHABLE = 3
WORDS = {"succeeded": "success", "failed": "failed", "cancelled": "failed"}

shown = subprocess.run(["refab", "show", sys.argv[1], "--json"], stdout=subprocess.PIPE, text=True)
if shown.returncode:
    # Jobs go on while the cluster's services are away.
    print("running" if shown.returncode == UNREACHABLE else "failed")
else:
    print(WORDS.get(json.loads(shown.stdout)["state"], "running"))
