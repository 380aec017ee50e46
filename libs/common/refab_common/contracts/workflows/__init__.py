"""Describes workflows, and defines the events and requests of the workflow service.

A workflow is a graph. In this package a *node* is always a vertex of that graph, and never a machine.
"""

# ruff: noqa: F403
from refab_common.contracts.workflows.description import *
from refab_common.contracts.workflows.events import *
from refab_common.contracts.workflows.requests import *
from refab_common.contracts.workflows.updates import *
