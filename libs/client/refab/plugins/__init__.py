"""The scheduler's plugin API. Later versions only add to it, so a plugin that works today keeps working."""

from refab.plugins.cluster import Blocked, Cluster, Column, Host, Mask, Placed, Rows, Scheduler, Scores, Waiting
from refab.plugins.plugin import API_VERSION, Plugin, PluginOptions
from refab.plugins.values import Change, Cycle, Ended, Preference, Rejection, Started, Submission, Wait
from refab_common.contracts.base import Duration, Reason
from refab_common.contracts.jobs import JobSpec, Shape
from refab_common.contracts.resources import Allocation, Node

__all__ = [
    "API_VERSION",
    "Allocation",
    "Blocked",
    "Change",
    "Cluster",
    "Column",
    "Cycle",
    "Duration",
    "Ended",
    "Host",
    "JobSpec",
    "Mask",
    "Node",
    "Placed",
    "Plugin",
    "PluginOptions",
    "Preference",
    "Reason",
    "Rejection",
    "Rows",
    "Scheduler",
    "Scores",
    "Shape",
    "Started",
    "Submission",
    "Wait",
    "Waiting",
]
