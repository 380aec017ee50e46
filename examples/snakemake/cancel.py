#!/usr/bin/env python3
"""Cancels the jobs of an interrupted Snakemake, which needs a single program for that and gives it two seconds."""

import subprocess
import sys

# A process of its own session goes on cancelling after Snakemake's time limit, and after another Ctrl-C.
subprocess.run(["sh", "-c", 'for id; do refab cancel "$id"; done', "sh", *sys.argv[1:]], start_new_session=True)
