"""Checks the policy for a local cluster's scheduler. It imports the scheduler, which is slow, only if there is one."""

import os
from pathlib import Path

from refab_common.contracts.cluster import ClusterConfig
from refab_common.errors import BadInput
from refab_common.text_files.yaml_file import YamlFile


def checked_policy(cluster_file: Path) -> str:
    """Returns the cluster file's policy, or else that of REFAB_POLICY, or else "".

    It is returned as JSON, so that a scheduler that restarts does not depend on the user's files.
    """
    file = YamlFile(cluster_file) if cluster_file.exists() else None
    if file and (policy := file.read(ClusterConfig).policy):
        from refab_scheduler.adapters.policy_loader import BadPolicy, load_profile

        try:
            load_profile(policy)
        except BadPolicy as error:
            raise file.error(("policy", *error.at), error.cause) from None
    elif inherited := os.environ.get("REFAB_POLICY"):
        from refab_scheduler.adapters.policy_loader import find_policy

        try:
            policy = find_policy(inherited)
        except BadInput as error:
            raise BadInput(f"REFAB_POLICY: {error}") from None
    else:
        return ""
    return policy.model_dump_json(exclude_defaults=True)
