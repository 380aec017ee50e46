"""Runs the real `refab` command and client against the in-memory cluster, for the requests that advice leads to."""

import json
import os
import shlex
from unittest.mock import patch

import refab
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.policy import Namespace
from refab_common.contracts.requests.accelerator import ChangeRegions
from refab_common.contracts.requests.inventory import ChangeNode
from refab_common.contracts.requests.scheduler import ChangeJob, ChangeNamespace
from refab_common.contracts.requests.updates import UpdateJobs
from refab_common.errors import Refused
from support.command_line.in_process import run_in_this_process


class MemoryClient(refab.Client):
    """A client whose requests go straight to the cores of an in-memory cluster, as a gateway would pass them on."""

    def __init__(self, cluster):
        self._cluster = cluster

    def why(self, id, **options):
        return self._cluster.why(id)

    def release(self, id, **filters):
        return self._call(None, f"/jobs/{id}/release")

    def waited(self, id):
        raise Refused("the in-memory cluster has no index of its events")

    def namespaces(self):
        return list(self._cluster.parts["scheduler"].core.namespaces.views())

    def _perform(self, operation):
        request = next(operation)
        return self._call(None, request.path, json.loads(request.body))

    def _call(self, reply, path, body=None, retry_timeout=0):
        match path.partition("?")[0].split("/")[1:]:
            case ["jobs", job, "update"]:
                command = UpdateJobs(job=job, user="user", **body | {"changes": SpecChanges(**body["changes"])})
            case ["jobs", job, "release" as action]:
                command = ChangeJob(job=job, action=action, user="user")
            case ["nodes", node]:
                command = ChangeNode(node=node, **body)
            case ["regions"]:
                command = ChangeRegions(user="operator", **body)
            case ["namespaces", name]:
                command = ChangeNamespace(namespace=Namespace(name=name, **body), fields=tuple(body))
            case _:
                raise NotImplementedError(path)
        answer = self._cluster.ask(command)
        self._cluster.settle()
        return answer


def run_pasted(cluster, line):
    """Runs a line as a shell would split it, checks that it succeeds, and returns what it has printed."""
    program, *words = shlex.split(line)
    assert program == "refab"
    with patch.object(refab, "Client", lambda: MemoryClient(cluster)):
        done = run_in_this_process(words, dict(os.environ))
    assert done.returncode == 0, f"{line} failed: {done.stderr}"
    return done.stdout
