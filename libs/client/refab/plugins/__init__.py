"""The scheduler's plugin API. Later versions only add to it, so a plugin that works today keeps working."""

from refab.plugins.cluster import Cluster, Column, Host, Mask, Placed, Rows, Scheduler, Scores, Waiting
from refab.plugins.plugin import API_VERSION, Plugin, PluginOptions
from refab.plugins.values import Change, Cycle, Ended, Preference, Rejection, Started, Submission, Wait
from refab_common.contracts.base import Duration
from refab_common.contracts.jobs import JobSpec, Shape
from refab_common.contracts.resources import Allocation, Node

__all__ = [
    "API_VERSION",
    "Allocation",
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
