"""Where a client finds its cluster."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from refab_common.errors import BadInput, Unreachable


def refab_home() -> Path:
    if home := os.environ.get("REFAB_HOME"):
        try:
            return Path(os.path.expanduser(home)).absolute()
        except FileNotFoundError:
            raise BadInput("REFAB_HOME is relative, and the working folder is gone; cd to one that exists") from None
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "refab")


class Address(NamedTuple):
    url: str
    token: str
    ca: str | None


def login_file() -> Path:
    return refab_home() / "login.json"


def saved_login() -> Address | None:
    return _read_address(login_file(), "refab login URL")


def local_address() -> Address:
    """That of the home's cluster."""
    if address := _read_address(refab_home() / "client.json", "refab up"):
        return address
    raise Unreachable(
        f"no cluster is running in {refab_home()}; start one with `refab up --detach`, "
        "or use another with `refab login URL`, or REFAB_URL and REFAB_TOKEN"
    )


def why_remote() -> str | None:
    """What sends commands to another cluster than the home's, and how to undo that."""
    if os.environ.get("REFAB_URL"):
        return "REFAB_URL is set, so other commands go to that cluster; unset it"
    return "you are logged in, so other commands go to that cluster; run `refab logout`" if saved_login() else None


def _read_address(path: Path, command: str) -> Address | None:
    try:
        saved = json.loads(path.read_bytes())
        return Address(str(saved["url"]), str(saved["token"]), str(saved["ca"]) if saved.get("ca") else None)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise BadInput(f"{path} cannot be read ({error}); `{command}` writes it anew") from None


def is_supervised() -> bool:
    """Whether the home's supervisor lives, so that a gateway that does not answer is on its way back."""
    try:
        pid = json.loads((refab_home() / "local" / "supervisor.json").read_bytes())[0]
    except (OSError, ValueError, LookupError):
        return False
    return os.path.exists(f"/proc/{pid}")
