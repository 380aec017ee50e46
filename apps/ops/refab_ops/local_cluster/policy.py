"""The policy that a local cluster's scheduler is given. Checking one imports the scheduler, so it is done at need."""

import os
from pathlib import Path

from refab_common.contracts.cluster import ClusterConfig
from refab_common.errors import BadInput
from refab_common.text_files.yaml_file import YamlFile


def checked_policy(cluster_file: Path) -> str:
    """The file's, or else REFAB_POLICY's, as JSON: a scheduler that restarts must not depend on the user's files."""
    if cluster_file.exists() and (policy := (file := YamlFile(cluster_file)).read(ClusterConfig).policy):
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
