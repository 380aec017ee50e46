"""Describes a job's nodes, and chooses the names under which its tasks can reach them."""

import json
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class JobNode(NamedTuple):
    """One node of a job, with the job's share of it."""

    name: str
    """The node's name in Refab."""
    listed_name: str
    """The name or address that stands for it in SLURM_JOB_NODELIST."""
    address: str
    port: int
    """Where its step daemon listens. It is 0 for a job on one node, which has no daemon."""
    tasks: int
    cpus: int
    gpus: int
    cpus_per_task: int | None
    """This and the next two are the job's options, which its steps inherit."""
    gpus_per_task: int | None
    tasks_per_gpu: int | None


def own_environment() -> dict[str, str]:
    """Returns the variables with which this process started. `os.environ` may have an LC_CTYPE that Python added."""
    with open("/proc/self/environ", encoding="utf-8", errors="surrogateescape", newline="") as file:
        entries = (entry.partition("=") for entry in file.read().split("\0"))
    return {name: value for name, has_value, value in entries if name and has_value}


def own_gpus(environment: Mapping[str, str]) -> list[str]:
    """Returns what CUDA_VISIBLE_DEVICES calls each of the job's GPUs on this node."""
    return [device["address"] for device in json.loads(environment.get("REFAB_DEVICES", "[]")) if "model" in device]


def own_node(environment: Mapping[str, str]) -> JobNode:
    """Returns the node that this process runs on, from the variable in which the scheduler describes it."""
    given = json.loads(environment["REFAB_TASKS"])
    name = environment["REFAB_NODE"]
    # If an override has left the job fewer CPUs than tasks, all of its tasks must still run.
    cpus = max(given["cpus"], given["tasks"])
    inherited = (given["cpus_per_task"], given["gpus_per_task"], given["tasks_per_gpu"])
    return JobNode(name, name, given["address"], 0, given["tasks"], cpus, len(own_gpus(environment)), *inherited)


def resolve(host: str) -> set[str]:
    try:
        return {str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):
        return set()


def with_listed_names(nodes: Sequence[JobNode], observed: Sequence[str]) -> list[JobNode]:
    """Gives each node a listed name that is distinct and can be reached. That is its own name, if this resolves.

    `observed` has for each node the IP address at its end of its connection to the first node.
    """
    is_one_machine = len(nodes) > 1 and len({node.address for node in nodes}) == 1
    result: dict[str, JobNode] = {}
    for position, (node, ip) in enumerate(zip(nodes, observed, strict=True)):
        addresses = resolve(node.address)
        candidates = [node.name] if resolve(node.name) & {ip, *addresses} else []
        if is_one_machine:  # On Linux, every address that begins with 127 is the machine itself.
            candidates.append(f"127.0.{position // 254}.{position % 254 + 1}")
        candidates += [node.address, ip] if addresses else [ip]
        # Several workers on one of several machines can use up its addresses, and then only the node's name is left.
        listed_name = next((one for one in candidates if one not in result), node.name)
        result[listed_name] = node._replace(listed_name=listed_name, address=node.address if addresses else ip)
    return list(result.values())
