"""Removes Refab's secrets from an environment, so that no job, tool, emulator or pilot inherits one."""

import os
import re
from collections.abc import Mapping

_NAMES_A_SECRET = re.compile(r"TOKEN|PASSWORD|SECRET|CREDENTIALS|KEY|SEED")
_SERVER_PREFIXES = ("REFAB_NATS_", "REFAB_BUS_", "REFAB_DATABASE_", "REFAB_POSTGRES_", "REFAB_FILE_STORE")
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")
_DISTINCTIVE = re.compile(r"[^/].{15,}")
"""A secret of this form is also removed from other variables. A short one, or a path, could be there by chance."""


def without_secrets(variables: Mapping[str, str] | None = None) -> dict[str, str]:
    """Returns the variables that hold none of Refab's secrets. By default it takes this process's own."""
    everything = dict(os.environ if variables is None else variables)
    secrets = {
        name: value
        for name, value in everything.items()
        if name.startswith("REFAB_") and (_NAMES_A_SECRET.search(name) or _URL_WITH_LOGIN.search(value))
    }
    distinctive_values = list(filter(_DISTINCTIVE.fullmatch, secrets.values()))
    return {
        name: value
        for name, value in everything.items()
        if not (name in secrets or name.startswith(_SERVER_PREFIXES) or any(one in value for one in distinctive_values))
    }
