"""Checks the policy for a local cluster's scheduler. Its imports are slow, so each is made only when it is needed."""

import os
from pathlib import Path

from refab_common.errors import BadInput


def checked_policy(cluster_file: Path) -> str:
    """Returns the cluster file's policy, or else that of REFAB_POLICY, or else "".

    It is returned as JSON, so that a scheduler that restarts does not depend on the user's files.
    """
    if cluster_file.exists() and (policy := _policy_of_file(cluster_file)):
        return policy
    if not (inherited := os.environ.get("REFAB_POLICY")):
        return ""
    from refab_scheduler.adapters.policy_loader import find_policy

    try:
        return find_policy(inherited).model_dump_json(exclude_defaults=True)
    except BadInput as error:
        raise BadInput(f"REFAB_POLICY: {error}") from None


def _policy_of_file(cluster_file: Path) -> str | None:
    from refab_common.contracts.cluster import ClusterConfig
    from refab_common.text_files.yaml_file import YamlFile

    file = YamlFile(cluster_file)
    if not (policy := file.read(ClusterConfig).policy):
        return None
    from refab_scheduler.adapters.policy_loader import BadPolicy, load_profile

    try:
        load_profile(policy)
    except BadPolicy as error:
        raise file.error(("policy", *error.at), error.cause) from None
    return policy.model_dump_json(exclude_defaults=True)
