"""`scontrol show`, which prints records of `Key=Value` words."""

import os
import sys
import time
from collections.abc import Iterable
from urllib.parse import urlsplit

from refab_common.errors import BadInput
from refab_common.indexes import MAX_INDEX
from refab_common.slurm.lists import expand_hosts
from refab_common.units import MIB
from refab_slurm.formats.values import (
    compress_hosts,
    format_duration,
    format_memory,
    format_moment,
    natural_order,
    seconds_since_1970,
)
from refab_slurm.gateway import Gateway, Json
from refab_slurm.jobs.job import SlurmJob
from refab_slurm.jobs.queue_fields import NULL, format_resources
from refab_slurm.jobs.selection import MIN_JOB_AGE, JobSelection, parse_job_ids
from refab_slurm.jobs.states import ACTIVE_STATES
from refab_slurm.jobs.step import SlurmStep, running_steps
from refab_slurm.nodes import SlurmNode, list_nodes
from refab_slurm.options import SLURM_VERSION
from refab_slurm.site import CLUSTER_NAME, Partition, Site

Record = list[dict[str, object]]
"""The lines of one record. A key whose value is None is left out."""

ENTITIES = ("config", "jobs", "jobid", "nodes", "nodename", "partitions", "partitionname", "reservations", "steps")
HOST_LISTS = ("hostnames", "hostlist", "hostlistsorted")


def show(words: list[str], on_one_line: bool) -> int:
    written, _, name = (words[0] if words else "").partition("=")
    name = ",".join(words[1:]) or name
    entity = next((one for one in (*ENTITIES, *HOST_LISTS) if written and one.startswith(written.lower())), None)
    if entity is None:
        print(
            f"invalid entity:{written} for keyword:show; `scontrol --help` lists those that Refab has", file=sys.stderr
        )
        return 1
    if entity in HOST_LISTS:
        return _show_hosts(entity, name)
    gateway = Gateway()
    if entity == "config":
        return _show_config(gateway)
    if entity.startswith("job"):
        return _show_jobs(gateway, name, on_one_line)
    if entity == "steps":
        return _show_steps(gateway, name, on_one_line)
    nodes = list_nodes(gateway)
    partitions = Site(gateway).partitions_with_time_limits()
    if entity.startswith("node"):
        records = {node.name: _node_record(node, partitions) for node in nodes}
        return _show_named("Node", records, list(expand_hosts(name)), on_one_line)
    names = [name] if name else []
    if entity.startswith("partition"):
        return _show_named(
            "Partition", {one.name: _partition_record(one, nodes) for one in partitions}, names, on_one_line
        )
    records = {one["name"]: _reservation_record(one) for one in gateway.get("/reservations")["reservations"]}
    return _show_named("Reservation", records, names, on_one_line)


def _print_records(records: Iterable[Record], on_one_line: bool) -> None:
    for record in records:
        lines = (" ".join(f"{key}={value}" for key, value in line.items() if value is not None) for line in record)
        print((" " if on_one_line else "\n   ").join(filter(None, lines)), end="\n" if on_one_line else "\n\n")


def _show_named(kind: str, records: dict[str, Record], names: list[str], on_one_line: bool) -> int:
    if not (records or names):
        print(f"No {kind.lower()}s in the system")
    for name in names or records:
        if name not in records:
            print(f"{kind} {name} not found")
            return 1
        _print_records([records[name]], on_one_line)
    return 0


def _show_hosts(entity: str, text: str) -> int:
    if text.startswith("/") and entity != "hostnames":
        with open(text) as file:
            text = file.read()
    text = text or os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST") or ""
    if not text:
        raise BadInput("host list is empty")
    if entity == "hostnames":
        for host in expand_hosts(text):
            print(host)
    else:
        hosts = list(expand_hosts(text))
        print(compress_hosts(sorted(hosts, key=natural_order) if entity == "hostlistsorted" else hosts))
    return 0


def _show_config(gateway: Gateway) -> int:
    gateway.get("/status")
    host = urlsplit(gateway.url).hostname
    settings = {
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "ClusterName": CLUSTER_NAME,
        "JobRequeue": 1,
        "MaxArraySize": MAX_INDEX,
        "MinJobAge": f"{MIN_JOB_AGE} sec",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_MEMORY",
        "SLURM_VERSION": SLURM_VERSION,
        "SlurmctldHost[0]": host,
    }
    print(f"Configuration data as of {format_moment(time.time(), '')}")
    for key, value in settings.items():
        print(f"{key:23} = {value}")
    print(f"\nSlurmctld(primary) at {host} is UP")
    return 0


def _show_jobs(gateway: Gateway, ids: str, on_one_line: bool) -> int:
    selection = JobSelection(gateway)
    selection.active_since = time.time() - MIN_JOB_AGE
    jobs = selection.find([id.job for id in parse_job_ids([ids])])
    if selection.unknown_ids:
        print("slurm_load_jobs error: Invalid job id specified", file=sys.stderr)
        return 1
    if not jobs:
        print("No jobs in the system")
    _print_records(map(_job_record, jobs), on_one_line)
    return 0


def _job_record(job: SlurmJob) -> Record:
    in_array = {"ArrayJobId": job.number, "ArrayTaskId": job.index_text, "ArrayTaskThrottle": job.throttle or None}
    return [
        {"JobId": job.raw_id, **(in_array if job.indexes else {}), "JobName": job.name},
        {"UserId": job.user if job.user_id is None else f"{job.user}({job.user_id})"},
        {"Priority": job.priority, "Nice": -job.priority, "Account": job.account, "QOS": job.qos},
        {"JobState": job.state, "Reason": job.reason, "Dependency": job.dependency or NULL},
        {
            "Requeue": int(job.spec["rerun"]),
            "Restarts": job.restarts,
            "BatchFlag": int(not job.spec["terminal"]),
            "ExitCode": "{}:{}".format(*job.exit_status),
        },
        {"RunTime": format_duration(job.elapsed), "TimeLimit": format_duration(job.time_limit), "TimeMin": "N/A"},
        {"SubmitTime": format_moment(job.submit_time, "Unknown")},
        {"StartTime": format_moment(job.shown_start, "Unknown"), "EndTime": format_moment(job.expected_end, "Unknown")},
        {"Partition": job.partition},
        {"ReqNodeList": job.selected_hosts("=") or NULL, "ExcNodeList": job.selected_hosts("!=") or NULL},
        {"NodeList": job.node_list},
        {"BatchHost": job.attempt.get("node")},
        {"NumNodes": job.node_count, "NumCPUs": job.cpus, "NumTasks": job.task_count, "CPUs/Task": job.cpus_per_task},
        {"TRES": format_resources(job.resources())},
        {"MinCPUsNode": job.cpus_per_node, "MinMemoryNode": format_memory(job.memory_per_node)},
        {"Features": job.features or NULL},
        {"Reservation": job.reservation or None},
        {"Command": job.command},
        {"WorkDir": job.spec["folder"]},
        {"Comment": job.comment or None},
        {"SystemComment": " ".join(job.message.split()) or None},
        {"StdErr": job.stream_path("stderr")},
        {"StdIn": job.stream_path("stdin")},
        {"StdOut": job.stream_path("stdout")},
        {"TresPerNode": job.gres or None},
    ]


def _node_record(node: SlurmNode, partitions: list[Partition]) -> Record:
    flags = [flag for flag, is_set in (("DRAIN", node.is_drained), ("NOT_RESPONDING", node.state_mark)) if is_set]
    gpus = node.json["gpus"]
    total = {"cpu": node.cpus, "mem": format_memory(node.memory_mib * MIB), "billing": node.cpus}
    allocated = {"cpu": node.allocated_cpus, "mem": format_memory(node.allocated_mib * MIB)}
    total |= {"gres/gpu": gpus["total"]} if gpus["total"] else {}
    allocated |= {"gres/gpu": gpus["used"]} if gpus["used"] else {}
    return [
        {"NodeName": node.name, "CoresPerSocket": 1},
        {"CPUAlloc": node.allocated_cpus, "CPUEfctv": node.cpus, "CPUTot": node.cpus, "CPULoad": "N/A"},
        {"AvailableFeatures": node.features or NULL},
        {"ActiveFeatures": node.features or NULL},
        {"Gres": node.gres() or NULL},
        {"NodeAddr": node.name, "NodeHostName": node.name, "Version": SLURM_VERSION},
        {"RealMemory": node.memory_mib, "AllocMem": node.allocated_mib, "FreeMem": "N/A", "Sockets": node.cpus},
        {"State": "+".join([node.base_state.upper(), *flags]), "ThreadsPerCore": 1, "Weight": 1},
        {"Partitions": ",".join(one.name for one in partitions if one.has_node(node.json))},
        {"CfgTRES": format_resources(total)},
        {"AllocTRES": format_resources(allocated) if node.allocated_cpus else ""},
        {"Reason": node.reason or None},
    ]


def _partition_record(partition: Partition, nodes: list[SlurmNode]) -> Record:
    members = [node for node in nodes if partition.has_node(node.json)]
    return [
        {"PartitionName": partition.name},
        {"AllowGroups": "ALL", "AllowAccounts": "ALL", "AllowQos": "ALL"},
        {"AllocNodes": "ALL", "Default": "YES" if partition.is_default else "NO", "QoS": "N/A"},
        {"DefaultTime": format_duration(partition.default_time) if partition.default_time else "NONE", "Hidden": "NO"},
        {
            "MaxNodes": "UNLIMITED",
            "MaxTime": format_duration(partition.max_time),
            "MinNodes": 0,
            "MaxCPUsPerNode": "UNLIMITED",
        },
        {"Nodes": compress_hosts(node.name for node in members) or NULL},
        {"PriorityTier": 1, "OverSubscribe": "NO"},
        {"State": "UP", "TotalCPUs": sum(node.cpus for node in members), "TotalNodes": len(members)},
        {"MaxMemPerNode": "UNLIMITED"},
    ]


def _reservation_record(reservation: Json) -> Record:
    start = seconds_since_1970(reservation["start"]) or 0
    end = seconds_since_1970(reservation["end"]) or 0
    nodes = set(reservation["nodes"]) or {device["node"] for device in reservation["devices"]}
    spec = reservation["spec"]
    return [
        {
            "ReservationName": reservation["name"],
            "StartTime": format_moment(start, "Unknown"),
            "EndTime": format_moment(end, "Unknown"),
            "Duration": format_duration(round(end - start)),
        },
        {"Nodes": compress_hosts(sorted(nodes, key=natural_order)), "NodeCnt": len(nodes)},
        {
            "Users": ",".join(spec["users"]) or NULL,
            "Accounts": spec["namespace"] or NULL,
            "State": "ACTIVE" if reservation["started_at"] else "INACTIVE",
        },
    ]


def _show_steps(gateway: Gateway, text: str, on_one_line: bool) -> int:
    ids = parse_job_ids([text])
    jobs = JobSelection(gateway, states=ACTIVE_STATES).find([id.job for id in ids])
    if not (steps := running_steps(gateway, jobs, ids)):
        print(f"Job step {text} not found" if text else "No job steps in the system")
        return int(bool(text))
    _print_records(map(_step_record, steps), on_one_line)
    return 0


def _step_record(step: SlurmStep) -> Record:
    times = {"StartTime": format_moment(step.start_time, "Unknown"), "TimeLimit": format_duration(step.time_limit)}
    return [
        {"StepId": step.id, "UserId": step.job.user_id, **times},
        {"State": step.state, "Partition": step.job.partition, "NodeList": step.node_list},
        {"Nodes": step.node_count, "CPUs": step.cpus, "Tasks": step.task_count, "Name": step.name},
    ]
