"""Reads and writes the `.env` file of a Compose deployment, which keeps the operator's choices and the passwords."""

import hashlib
import ipaddress
import re
import secrets
import socket
from dataclasses import dataclass
from pathlib import Path

from refab import Client
from refab_common.errors import BadInput
from refab_common.system.atomic_files import write_atomically
from refab_ops.services import SERVICES

PREFIX = "REFAB_DEPLOY_"
"""Compose prefers the shell's variables to the file's, so these names must not be ones that people export."""

RENEWAL_DAYS = 30
"""This long before a certificate ends, the doctor warns and `refab deploy` renews it."""

_SECRETS = ("TOKEN", *(f"{name.upper()}_PASSWORD" for name in ("postgres", "grafana", *SERVICES)))
_REPLACEABLE_SECRETS = ("GATEWAY_PASSWORD",)
"""A deployment of the first release lacks these. `deploy/postgres-roles.sql` gives the database the new value."""
_BASE_FILE = "docker-compose.yml"
_STANDBY_FILE = "docker-compose.standby.yml"
_OVERRIDE_FILE = "docker-compose.override.yml"
_HEADING = "# Written by `make deploy`, which keeps these secrets and whatever you add. Keep a copy in a safe place."


@dataclass(frozen=True)
class Choices:
    """The options of `refab deploy`. One that is None keeps its earlier value."""

    standby: bool | None = None
    monitoring: bool | None = None
    tls: bool | None = None
    listen: str | None = None
    host: str | None = None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Deployment:
    """A folder with docker-compose.yml, and the settings in its `.env`. `deployment["HOST"]` is REFAB_DEPLOY_HOST.

    Only `choose` changes the file. It keeps the lines that the operator has added.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.env_file = self.folder / ".env"
        self.cluster_file = self.folder / "deploy" / "cluster.yaml"
        self.secrets = self.folder / "deploy" / "secrets"
        self.notifications_file = self.secrets / "notifications.yaml"
        self.mounted = self.secrets / "mounted"
        self.certificates = self.secrets / "tls"
        self._lines = self.env_file.read_text().splitlines() if self.env_file.is_file() else [_HEADING]

    def exists(self) -> bool:
        return bool(self["TOKEN"])

    def __getitem__(self, name: str) -> str:
        return self._get(PREFIX + name)

    @property
    def standby(self) -> bool:
        return _STANDBY_FILE in self._get("COMPOSE_FILE")

    @property
    def monitoring(self) -> bool:
        return "monitoring" in self._get("COMPOSE_PROFILES")

    @property
    def authority(self) -> Path | None:
        """The certificate authority's certificate, or None if the deployment has no TLS."""
        return self.certificates / "ca.pem" if self["TLS"] else None

    @property
    def bus_servers(self) -> tuple[str, ...]:
        return ("nats", "nats2", "nats3") if self.standby else ("nats",)

    @property
    def local_url(self) -> str:
        """The URL by which this machine reaches the gateway. Other machines use `self["URL"]`."""
        return self._url("127.0.0.1" if self["LISTEN"] == "0.0.0.0" else self["LISTEN"])

    def with_second_gateway(self, url: str) -> str:
        """Adds the second gateway's URL on the same host to that of the first, if the deployment has two."""
        return f"{url},{url.rpartition(':')[0]}:{self['GATEWAY2_PORT'] or 8401}" if self.standby else url

    def client(self) -> Client:
        return Client(self.with_second_gateway(self.local_url), self["TOKEN"], ca=self.authority)

    def choose(self, choices: Choices) -> None:
        """Writes the choices to `.env`, with any secret that it lacks. A secret that it has is never replaced."""
        if not (self.folder / _BASE_FILE).is_file():
            raise BadInput(f"{self.folder} has no {_BASE_FILE}; run this in a copy of Refab's repository")
        lost = [name for name in _SECRETS if not self[name] and name not in _REPLACEABLE_SECRETS]
        if lost and self.secrets.exists():
            raise BadInput(
                f"{self.env_file} lacks {PREFIX}{lost[0]}, and a new one would not open the deployment's data. Put "
                f"the file back, or start afresh: remove its containers and volumes, and then {self.secrets}"
            )
        listen, host = self._addresses(choices)
        leaves_loopback = not is_loopback(listen) and is_loopback(self["LISTEN"] or "127.0.0.1")
        tls = _either(choices.tls, leaves_loopback or bool(self["TLS"]))
        standby = [_STANDBY_FILE] if _either(choices.standby, self.standby) else []
        override = [_OVERRIDE_FILE] if (self.folder / _OVERRIDE_FILE).exists() else []
        has_notifier = self.notifications_file.exists()
        if has_notifier:
            from refab_notifier.channels import read_notifications_file  # Apprise is slow to import.

            read_notifications_file(self.notifications_file)
        profiles = {"monitoring": _either(choices.monitoring, self.monitoring), "notifications": has_notifier}
        self._set("COMPOSE_PROFILES", ",".join(name for name, is_wanted in profiles.items() if is_wanted))
        self._set("COMPOSE_FILE", ":".join([_BASE_FILE, *standby, *override]))
        values = {name: secrets.token_hex(24) for name in _SECRETS if not self[name]}
        values |= {"LISTEN": listen, "HOST": host, "TLS": "on" if tls else "", "BUS_SCHEME": "tls" if tls else "nats"}
        values["LOOPBACK"] = "yes" if is_loopback(listen) else ""
        # Compose replaces a container whose variables change, so the notifier restarts when its file has changed.
        digest = hashlib.sha256(self.notifications_file.read_bytes()).hexdigest()[:12] if has_notifier else ""
        values["NOTIFICATIONS"] = digest
        for name, value in values.items():
            self._set(PREFIX + name, value)
        self._set(f"{PREFIX}URL", self._url(host))
        write_atomically(self.env_file, "\n".join(self._lines) + "\n")

    def _addresses(self, choices: Choices) -> tuple[str, str]:
        listen = choices.listen or self["LISTEN"] or "127.0.0.1"
        try:
            ipaddress.IPv4Address(listen)
        except ValueError:
            raise BadInput(f"--listen takes an IPv4 address of this machine, or 0.0.0.0, not {listen!r}") from None
        # Enrolled hosts know the deployment by its name, so that stays when it moves to another address of the network.
        has_network_name = self["HOST"] != self["LISTEN"] and not is_loopback(self["HOST"])
        keeps_host = listen == self["LISTEN"] or (has_network_name and not is_loopback(listen))
        earlier_host = self["HOST"] if keeps_host else ""
        host = choices.host or earlier_host or (socket.gethostname() if listen == "0.0.0.0" else listen)
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}", host):
            raise BadInput(f"{host!r} is not a host name or an IPv4 address; give one with --host")
        return listen, host

    def _url(self, host: str) -> str:
        return f"{'https' if self['TLS'] else 'http'}://{host}:{self['GATEWAY_PORT'] or 8400}"

    def _get(self, name: str) -> str:
        matches = [found for line in self._lines if (found := _assignment(name, line))]
        return matches[-1][1] if matches else ""

    def _set(self, name: str, value: str) -> None:
        if any(_assignment(name, line) for line in self._lines):
            self._lines = [f"{name}={value}" if _assignment(name, line) else line for line in self._lines]
        else:
            self._lines.append(f"{name}={value}")


def _assignment(name: str, line: str) -> re.Match[str] | None:
    """Matches a line that sets the variable. The value is the first group."""
    return re.match(rf"""\s*(?:export\s+)?{name}\s*=\s*["']?([^\s"']*)""", line)


def _either(chosen: bool | None, otherwise: bool) -> bool:
    return otherwise if chosen is None else chosen
