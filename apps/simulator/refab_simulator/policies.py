"""Chooses the scheduling policies that a simulation compares."""

from collections.abc import Sequence

from refab_common.contracts.cluster import ClusterConfig
from refab_common.contracts.policy import Policy
from refab_scheduler.adapters.policy_loader import find_policy


def choose_policies(names: Sequence[str], config: ClusterConfig, recorded: Policy | None = None) -> dict[str, Policy]:
    """Returns the policies by their labels. Without names, it takes the cluster file's policy, or else the export's."""
    if names:
        return {name: find_policy(name) for name in names}
    if recorded and config.policy in (None, recorded):
        return {"same policy": recorded}
    return {"cluster file": config.policy} if config.policy else {"default": Policy()}
