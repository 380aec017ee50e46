"""The events about jobs, nodes and devices, in one module for each publisher. All can be imported from here.

The events about workflows, pools and image builds are defined beside the other messages of those features.
"""

# ruff: noqa: F403
from refab_common.contracts.events.accelerator import *
from refab_common.contracts.events.inventory import *
from refab_common.contracts.events.runtime import *
from refab_common.contracts.events.scheduler import *
from refab_common.contracts.events.worker import *
