#!/usr/bin/env python3
"""Submits the script that Snakemake has written for one job, and prints the job's id."""

import json
import os
import sys
from pathlib import Path

PREFIX = "# properties = "
FLAGS = {"mem_mb": "--memory={}M", "gpu": "--gpus={}", "runtime": "--time={}m"}

script = sys.argv[1]
line = next(line for line in Path(script).read_text().splitlines() if line.startswith(PREFIX))
properties = json.loads(line.removeprefix(PREFIX))
resources = properties["resources"]

options = [f"--name={properties.get('rule') or properties['groupid']}", f"--cpus={properties['threads']}"]
options += [flag.format(resources[name]) for name, flag in FLAGS.items() if name in resources]
# A rule names its FPGA functions like this: function="sha256", or function="gzip:2,sha256".
options += [f"--function={function}" for function in str(resources.get("function", "")).replace(",", " ").split()]
os.execvp("refab", ["refab", "submit", *options, "--", script])
