"""The ways of deciding that a simulation can compare."""

from collections.abc import Sequence

from refab_common.contracts.cluster import ClusterConfig
from refab_common.contracts.policy import Policy
from refab_scheduler.adapters.policy_loader import find_policy


def choose_policies(names: Sequence[str], config: ClusterConfig, recorded: Policy | None = None) -> dict[str, Policy]:
    """Each by what to call it. With no name, it is the cluster file's, as for `refab up`, or else the export's."""
    if names:
        return {name: find_policy(name) for name in names}
    if recorded and config.policy in (None, recorded):
        return {"same policy": recorded}
    return {"cluster file": config.policy} if config.policy else {"default": Policy()}
