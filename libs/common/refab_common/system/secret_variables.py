"""Which variables are Refab's secrets. No job, tool, emulator or pilot inherits one."""

import os
import re
from collections.abc import Mapping

_NAMES_A_SECRET = re.compile(r"TOKEN|PASSWORD|SECRET|CREDENTIALS|KEY|SEED")
_OF_A_SERVER = ("REFAB_NATS_", "REFAB_BUS_", "REFAB_DATABASE_", "REFAB_POSTGRES_", "REFAB_FILE_STORE")
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")
_UNMISTAKABLE = re.compile(r"[^/].{15,}")
"""A secret like this is also known under another name. A short one, or a path, could be there by chance."""


def without_secrets(variables: Mapping[str, str] | None = None) -> dict[str, str]:
    """By default, of this process's own."""
    everything = dict(os.environ if variables is None else variables)
    secrets = {
        name: value
        for name, value in everything.items()
        if name.startswith("REFAB_") and (_NAMES_A_SECRET.search(name) or _URL_WITH_LOGIN.search(value))
    }
    telltales = list(filter(_UNMISTAKABLE.fullmatch, secrets.values()))
    return {
        name: value
        for name, value in everything.items()
        if not (name in secrets or name.startswith(_OF_A_SERVER) or any(one in value for one in telltales))
    }
