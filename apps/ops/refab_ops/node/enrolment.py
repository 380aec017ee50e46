"""From a join token, or what an earlier one left, to a credential and a bus. The worker only ever dials out."""

import os
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from refab_common.bus.credentials import Credential, Key
from refab_common.contracts.base import Model
from refab_common.contracts.pools import Admission
from refab_common.errors import BadInput, Refused, Unreachable
from refab_common.settings import RuntimeSettings
from refab_common.system.atomic_files import write_atomically

DIAL_SECONDS = 3.0
CREDENTIAL, ENROLMENT, KEY = "bus.creds", "enrolment.json", "bus.key"


class Enrolment(Model):
    """Kept beside the credential, in the worker's data folder."""

    node: str
    machine: str
    """A data folder may be in a home that many machines mount."""
    bus_urls: tuple[str, ...]
    tls_ca: Path | None = None

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            return cls.model_validate_json((folder / ENROLMENT).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError):
            raise BadInput(f"{folder / ENROLMENT} cannot be read; delete it, and join with a new token") from None

    def variables(self, folder: Path) -> dict[str, str]:
        trusted = {"REFAB_TLS_CA": str(self.tls_ca)} if self.tls_ca else {}
        return {"REFAB_NATS_URL": ",".join(self.bus_urls), "REFAB_NATS_CREDENTIALS": str(folder / CREDENTIAL)} | trusted


def enrolled_here(data: Path) -> list[str]:
    found = (Enrolment.read(path.parent) for path in data.glob(f"worker.*/{ENROLMENT}"))
    return sorted(one.node for one in found if one and one.machine == socket.gethostname())


def enrol_host(settings: RuntimeSettings, node: str, urls: Sequence[str], token: str, patience: float) -> None:
    """A service manager gives the same token at every start, so one that no longer works stops no enrolled host."""
    folder = settings.folder_of(f"worker:{node}")
    if not (folder / KEY).exists():  # Kept before it is shown: if the reply is lost, the name is still this host's.
        write_atomically(folder / KEY, Key.make().seed)
    is_enrolled = Enrolment.read(folder) is not None
    try:
        _join(settings, node, Key((folder / KEY).read_text().strip()), urls, token, 0 if is_enrolled else patience)
    except (Refused, Unreachable) as error:
        if not is_enrolled:
            raise
        print(f"Going on with the credential in {folder}, since {error}", file=sys.stderr, flush=True)


def enrol_pilot(settings: RuntimeSettings, urls: Sequence[str], token: str, patience: float) -> Admission | None:
    return _join(settings, "pilot", Key.make(), urls, token, patience)


def _join(
    settings: RuntimeSettings, node: str, key: Key, urls: Sequence[str], token: str, patience: float
) -> Admission | None:
    """Tries the gateway's addresses in turn."""
    from refab import Client

    clients, proof = [Client(url, token) for url in urls], key.sign(token.encode()).hex()
    deadline, pause = time.monotonic() + patience, 0.1
    while True:
        problems = []
        for client in clients:
            try:
                with client:
                    joined = client.join(node, key.public, proof)
                answering = _answering(joined.bus_urls)
            except Unreachable as error:
                problems.append(str(error).partition("; check the URL")[0])
                continue
            # A host outlasts a server's absence, and keeps every address.
            name, bus_urls = (joined.admission.node, answering) if joined.admission else (node, joined.bus_urls)
            folder, authority = settings.folder_of(f"worker:{name}"), settings.tls_ca and settings.tls_ca.absolute()
            enrolment = Enrolment(node=name, machine=socket.gethostname(), bus_urls=bus_urls, tls_ca=authority)
            write_atomically(folder / CREDENTIAL, Credential(joined.jwt, key).text)
            write_atomically(folder / ENROLMENT, enrolment.model_dump_json())
            for variable in enrolment.variables(folder):  # What the token gave wins over what was set before.
                os.environ.pop(variable, None)
            return joined.admission
        if time.monotonic() >= deadline:
            raise Unreachable(f"could not join: {'; '.join(problems)}")
        time.sleep(pause := min(2 * pause, 5, max(0, deadline - time.monotonic())))


def _answering(bus_urls: Sequence[str]) -> tuple[str, ...]:
    found, problems = [], []
    for url in bus_urls:
        bus = urlsplit(url)
        try:
            socket.create_connection((bus.hostname, bus.port or 4222), DIAL_SECONDS).close()
            found.append(url)
        except (OSError, ValueError) as error:
            problems.append(f"{bus.netloc} ({getattr(error, 'strerror', None) or error})")
    if not found:
        raise Unreachable(f"the bus does not answer at {', '.join(problems)}; see the gateway's REFAB_BUS_ADDRESSES")
    return tuple(found)
