"""docs/reference/limits.md states the limits that the code has."""

import re
from pathlib import Path

from refab_common import indexes, limits
from refab_common.bus import wire
from refab_common.contracts import files, jobs
from refab_common.contracts.jobs.spec import MAX_SPEC_BYTES
from refab_common.submission import graphs
from refab_common.text_files import source, yaml_syntax
from refab_common.units import format_size
from refab_gateway.filestore.file_ownership import LARGEST_LISTING
from refab_gateway.http.connections import MOST_IDLE_CONNECTIONS
from refab_gateway.settings import GatewaySettings
from refab_jobfiles import budget
from refab_jobfiles.condor import expressions, macros, queue_statement
from refab_jobfiles.sbatch import node_selection, script
from refab_jobfiles.traces import detection
from refab_replay.files import LARGEST_EXPORT


def test_the_table_is_true():
    gateway, spec = GatewaySettings(token="t"), jobs.JobSpec.model_json_schema()["properties"]
    counts = {
        "A request to a service, in bytes": wire.MAX_EVENT_BYTES,
        "Requests a second, for each user": gateway.request_rate,
        "Wrong tokens a second, for each address": gateway.failed_login_rate,
        "Connections in use, for each user": gateway.user_connections,
        "Idle connections to a gateway": MOST_IDLE_CONNECTIONS,
        "An array's highest index": indexes.MAX_INDEX,
        "An array's separate ranges": indexes.MAX_RANGES,
        "Jobs of one `queue` statement": queue_statement.MOST_JOBS,
        "A gang's members": spec["gang"]["anyOf"][0]["maximum"],
        "Jobs that one job waits for": spec["after"].get("maxItems") or spec["after"]["maxLength"],
        "A job's kinds of function and attachment": jobs.MOST_KINDS,
        "A workflow's nodes": limits.MOST_NODES,
        "A workflow's edges": limits.MOST_EDGES,
        "Levels of JSON or YAML": limits.DEEPEST_VALUE,
        "Levels of sub-workflows": graphs.DEEPEST,
        "Levels of included files": budget.DEEPEST_FILES,
        "Files included by included files": budget.INNER_INCLUSIONS,
        "Levels of macros": macros.DEEPEST,
        "Macros filled in for one value": macros.MOST_SUBSTITUTIONS,
        "Levels of an HTCondor expression": expressions.DEEPEST,
        "Words and signs of an HTCondor expression": expressions.MOST_TOKENS,
        "An `sbatch` script, in bytes": script.LONGEST_SCRIPT,
        "An `sbatch` list of hosts written out, in characters": node_selection.LONGEST_HOST_LIST,
        "Lines of any text file": source.MOST_LINES,
        "Jobs in one request to `/jobs/batch`": limits.MOST_JOBS_IN_A_BATCH,
    }
    sizes = {
        "A request's line and headers": limits.LARGEST_HEAD,
        "A request's JSON": limits.LARGEST_BODY,
        "A job's command and variables": jobs.MAX_COMMAND_BYTES,
        "A job's whole spec as JSON": MAX_SPEC_BYTES,
        "A job's list of inputs and outputs": files.MAX_LISTED_BYTES,
        "A value with its macros and variables filled in": budget.LONGEST_VALUE,
        "All text that one file's macros, variables and includes make": budget.LARGEST_EXPANSION,
        "What YAML aliases may add": yaml_syntax.ALIAS_ALLOWANCE,
        "A job file, a DAG or a list of items": source.LARGEST_WORKFLOW,
        "A job or a workflow in YAML": source.LARGEST_YAML_WORKFLOW,
        "A cluster file, policy or manifest, or what a submit file includes or runs": source.LARGEST_FILE,
        "A trace or a workload": detection.LARGEST_TRACE,
        "An event export to replay": LARGEST_EXPORT,
        "An image": limits.LARGEST_IMAGE,
        "One input, output or checkpoint file": limits.LARGEST_JOB_FILE,
        "The listing of a job's stored inputs, or of results to fetch": LARGEST_LISTING,
    }
    table = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text().partition("\n## ")[0]

    stated = dict(re.findall(r"^\| (.+?) \| (.+?) \|", table, re.MULTILINE)[2:])

    shown = {what: f"{count:,.0f}" for what, count in counts.items()}
    assert stated == shown | {what: format_size(size) for what, size in sizes.items()}
