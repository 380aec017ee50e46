"""Lists the services' cores, and creates one again from the configuration that an export recorded."""

from typing import Any, cast, get_type_hints

from refab_accelerator.domain.core import AcceleratorCore
from refab_common.contracts.policy import Policy
from refab_common.core import Core
from refab_inventory.domain.core import InventoryCore
from refab_monitor.domain.core import MonitorCore
from refab_provisioner.domain.core import ProvisionerCore
from refab_scheduler.adapters.policy_loader import load_profile
from refab_scheduler.domain.core import SchedulerCore
from refab_worker.domain.core import WorkerCore
from refab_workflow.domain.core import WorkflowCore

CORES: dict[str, Any] = {
    kind.name: kind
    for kind in (SchedulerCore, InventoryCore, AcceleratorCore, MonitorCore, WorkerCore, WorkflowCore, ProvisionerCore)
}
"""The class of each core, by its name."""


def make_core(name: str, configuration: dict[str, Any], policy: Policy | None) -> Core:
    """Creates a core with its recorded settings. If `policy` is given, it replaces the scheduler's recorded policy."""
    kind = CORES[name]
    model = get_type_hints(kind.__init__)["settings"]
    known = {key: value for key, value in configuration["settings"].items() if key in model.model_fields}
    # Numbers skip validation, because a size is recorded in bytes and the validator reads a bare number as MiB.
    numbers = {key: value for key, value in known.items() if isinstance(value, int | float)}
    settings = model.model_validate({key: known[key] for key in known.keys() - numbers}).model_copy(update=numbers)
    if kind is SchedulerCore:
        return SchedulerCore(settings, load_profile(policy or Policy.model_validate(configuration["policy"])))
    return cast(Core, kind(settings))
