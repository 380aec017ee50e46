"""Refab's Python client. Names are imported on first use, so that `import refab` costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refab.aio.client import AsyncClient
    from refab.calls.submitting import PartlySubmitted
    from refab.channel import Channel
    from refab.client import Client, OutputLost
    from refab.devices import DeviceError, JobDevice, call_function, job_devices
    from refab.futures.errors import CallFailed
    from refab.futures.executor import Executor
    from refab.futures.future import JobFuture
    from refab.futures.joblib_registration import register_joblib_backend
    from refab.job_list import JobList
    from refab.port_forward import PortForward
    from refab.workflow import Workflow
    from refab_common.contracts.cluster import ImageConfig
    from refab_common.contracts.jobs import Job, JobSpec, Terminal
    from refab_common.errors import BadInput, Forbidden, NotFound, RefabError, Refused, Unreachable

__all__ = [
    "AsyncClient",
    "BadInput",
    "CallFailed",
    "Channel",
    "Client",
    "DeviceError",
    "Executor",
    "Forbidden",
    "ImageConfig",
    "Job",
    "JobDevice",
    "JobFuture",
    "JobList",
    "JobSpec",
    "NotFound",
    "OutputLost",
    "PartlySubmitted",
    "PortForward",
    "RefabError",
    "Refused",
    "Terminal",
    "Unreachable",
    "Workflow",
    "call_function",
    "job_devices",
    "register_joblib_backend",
]

_MODULES = {
    "AsyncClient": "refab.aio.client",
    "Channel": "refab.channel",
    "PortForward": "refab.port_forward",
    "Client": "refab.client",
    "DeviceError": "refab.devices",
    "JobDevice": "refab.devices",
    "call_function": "refab.devices",
    "job_devices": "refab.devices",
    "JobList": "refab.job_list",
    "OutputLost": "refab.client",
    "PartlySubmitted": "refab.calls.submitting",
    "CallFailed": "refab.futures.errors",
    "Executor": "refab.futures.executor",
    "JobFuture": "refab.futures.future",
    "register_joblib_backend": "refab.futures.joblib_registration",
    "Workflow": "refab.workflow",
    "ImageConfig": "refab_common.contracts.cluster",
    "Job": "refab_common.contracts.jobs",
    "JobSpec": "refab_common.contracts.jobs",
    "Terminal": "refab_common.contracts.jobs",
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'refab' has no attribute {name!r}")
        return getattr(import_module(_MODULES.get(name, "refab_common.errors")), name)
