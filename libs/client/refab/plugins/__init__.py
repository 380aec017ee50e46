"""The scheduler's plugin API. Later versions only add to it, so a plugin that works today keeps working.

A plugin imports all that it needs from here: its base class, the types that it receives and returns, and helpers for
resource amounts, taints and messages. docs/guides/plugins.md explains them.
"""

from refab.plugins.cluster import Blocked, Cluster, Column, Host, Mask, Placed, Rows, Scheduler, Scores, Waiting
from refab.plugins.plugin import API_VERSION, Plugin, PluginOptions
from refab.plugins.values import (
    Change,
    Cycle,
    Ended,
    ExtendedJob,
    Extension,
    Preference,
    Rejection,
    Started,
    Submission,
    Wait,
)
from refab_common.contracts.base import Duration, Reason
from refab_common.contracts.files import CONDA, SUBMIT_SIDE
from refab_common.contracts.jobs import JobSpec, Shape
from refab_common.contracts.jobs.worker_features import WORKER_FEATURES
from refab_common.contracts.matching import CORDONED, DRAINING, Taint, Toleration, tolerated_for
from refab_common.contracts.reservations import AdvanceReservation
from refab_common.contracts.resources import Allocation, Gpu, Node
from refab_common.placement.instances import shortfall
from refab_common.tree import LOCAL_JOBS, WHOLE, NodeInfo, RegionKey, gpu_capacity, gpu_demand, millis, regions_of
from refab_common.units import format_duration, format_size, format_time, plural, size_argument

__all__ = [
    "API_VERSION",
    "CONDA",
    "CORDONED",
    "DRAINING",
    "LOCAL_JOBS",
    "SUBMIT_SIDE",
    "WHOLE",
    "WORKER_FEATURES",
    "AdvanceReservation",
    "Allocation",
    "Blocked",
    "Change",
    "Cluster",
    "Column",
    "Cycle",
    "Duration",
    "Ended",
    "ExtendedJob",
    "Extension",
    "Gpu",
    "Host",
    "JobSpec",
    "Mask",
    "Node",
    "NodeInfo",
    "Placed",
    "Plugin",
    "PluginOptions",
    "Preference",
    "Reason",
    "RegionKey",
    "Rejection",
    "Rows",
    "Scheduler",
    "Scores",
    "Shape",
    "Started",
    "Submission",
    "Taint",
    "Toleration",
    "Wait",
    "Waiting",
    "format_duration",
    "format_size",
    "format_time",
    "gpu_capacity",
    "gpu_demand",
    "millis",
    "plural",
    "regions_of",
    "shortfall",
    "size_argument",
    "tolerated_for",
]
