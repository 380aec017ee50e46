"""Describes a job as it is submitted, and the attempts and states that follow."""

# ruff: noqa: F403
from refab_common.contracts.jobs.ids import *
from refab_common.contracts.jobs.requirements import *
from refab_common.contracts.jobs.shape import *
from refab_common.contracts.jobs.spec import *
from refab_common.contracts.jobs.status import *
from refab_common.contracts.jobs.tasks import *
