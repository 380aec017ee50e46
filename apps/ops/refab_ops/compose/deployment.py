"""A folder with docker-compose.yml, and the choices and passwords that its `.env` keeps."""

import ipaddress
import re
import secrets
import socket
from dataclasses import dataclass
from pathlib import Path

from refab import Client
from refab_common.errors import BadInput
from refab_common.system.atomic_files import write_atomically

PREFIX = "REFAB_DEPLOY_"
"""Compose prefers the shell's variables to the file's, so these names must not be ones that people export."""

DATABASES = ("scheduler", "inventory", "accelerator", "monitor", "workflow", "provisioner")
_SECRETS = ("TOKEN", *(f"{name.upper()}_PASSWORD" for name in ("postgres", "grafana", *DATABASES)))
_BASE, _STANDBY, _OWN = "docker-compose.yml", "docker-compose.standby.yml", "docker-compose.override.yml"
_HEADING = "# Written by `make deploy`, which keeps these secrets and whatever you add. Keep a copy in a safe place."


@dataclass(frozen=True)
class Choices:
    """What is None stays as it was."""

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
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.env_file, self.secrets = self.folder / ".env", self.folder / "deploy" / "secrets"
        self.mounted, self.certificates = self.secrets / "mounted", self.secrets / "tls"
        self._lines = self.env_file.read_text().splitlines() if self.env_file.is_file() else [_HEADING]

    def exists(self) -> bool:
        return bool(self["TOKEN"])

    def __getitem__(self, name: str) -> str:
        return self._get(PREFIX + name)

    @property
    def standby(self) -> bool:
        return _STANDBY in self._get("COMPOSE_FILE")

    @property
    def monitoring(self) -> bool:
        return "monitoring" in self._get("COMPOSE_PROFILES")

    @property
    def authority(self) -> Path | None:
        return self.certificates / "ca.pem" if self["TLS"] else None

    @property
    def bus_servers(self) -> tuple[str, ...]:
        return ("nats", "nats2", "nats3") if self.standby else ("nats",)

    @property
    def local_url(self) -> str:
        """The gateway as this machine reaches it, whatever others call it."""
        return self._url("127.0.0.1" if self["LISTEN"] == "0.0.0.0" else self["LISTEN"])

    def client(self) -> Client:
        return Client(self.local_url, self["TOKEN"], ca=self.authority)

    def choose(self, choices: Choices) -> None:
        """Write `.env`. A secret that it has is never replaced."""
        if not (self.folder / _BASE).is_file():
            raise BadInput(f"{self.folder} has no {_BASE}; run this in a copy of Refab's repository")
        if self.secrets.exists() and (lost := [name for name in _SECRETS if not self[name]]):
            raise BadInput(
                f"{self.env_file} lacks {PREFIX}{lost[0]}, and a new one would not open the deployment's data. Put "
                f"the file back, or start afresh: remove its containers and volumes, and then {self.secrets}"
            )
        listen, host = self._addresses(choices)
        is_opened = not is_loopback(listen) and is_loopback(self["LISTEN"] or "127.0.0.1")
        tls = _either(choices.tls, is_opened or bool(self["TLS"]))
        standby = [_STANDBY] if _either(choices.standby, self.standby) else []
        own = [_OWN] if (self.folder / _OWN).exists() else []
        self._set("COMPOSE_PROFILES", "monitoring" if _either(choices.monitoring, self.monitoring) else "")
        self._set("COMPOSE_FILE", ":".join([_BASE, *standby, *own]))
        values = {name: secrets.token_hex(24) for name in _SECRETS if not self[name]}
        values |= {"LISTEN": listen, "HOST": host, "TLS": "on" if tls else "", "BUS_SCHEME": "tls" if tls else "nats"}
        values["LOOPBACK"] = "yes" if is_loopback(listen) else ""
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
        kept = self["HOST"] if listen == self["LISTEN"] else ""
        host = choices.host or kept or (socket.gethostname() if listen == "0.0.0.0" else listen)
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
    return re.match(rf"""\s*(?:export\s+)?{name}\s*=\s*["']?([^\s"']*)""", line)


def _either(chosen: bool | None, otherwise: bool) -> bool:
    return otherwise if chosen is None else chosen
