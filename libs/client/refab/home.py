"""Where a client finds its cluster."""

import json
import os
from pathlib import Path

from refab_common.errors import BadInput, Unreachable


def refab_home() -> Path:
    if home := os.environ.get("REFAB_HOME"):
        try:
            return Path(os.path.expanduser(home)).absolute()
        except FileNotFoundError:
            raise BadInput("REFAB_HOME is relative, and the working folder is gone; cd to one that exists") from None
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "refab")


def local_address() -> tuple[str, str]:
    """The URL and token of the home's cluster."""
    path = refab_home() / "client.json"
    try:
        settings = json.loads(path.read_bytes())
        return str(settings["url"]), str(settings["token"])
    except (FileNotFoundError, NotADirectoryError):
        raise Unreachable(
            f"no cluster is running in {path.parent}; start one with `refab up --detach`, "
            "or set REFAB_URL and REFAB_TOKEN"
        ) from None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise BadInput(f"{path} cannot be read ({error}); `refab up` writes it anew") from None


def is_supervised() -> bool:
    """Whether the home's supervisor lives, so that a gateway that does not answer is on its way back."""
    try:
        pid = json.loads((refab_home() / "local" / "supervisor.json").read_bytes())[0]
    except (OSError, ValueError, LookupError):
        return False
    return os.path.exists(f"/proc/{pid}")
