"""The ways of deciding that a simulation can compare."""

from collections.abc import Sequence

from refab_common.contracts.cluster import ClusterConfig
from refab_common.contracts.policy import Policy
from refab_scheduler.policy import find_policy


def choose_policies(names: Sequence[str], config: ClusterConfig) -> dict[str, Policy]:
    """Each by what to call it. With no name, it is the cluster file's, as for `refab up`."""
    if names:
        return {name: find_policy(name) for name in names}
    return {"cluster file": config.policy} if config.policy else {"default": Policy()}
