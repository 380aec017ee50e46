"""Stores the id, token and addresses that a local cluster keeps from one start to the next."""

import secrets
import socket
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from refab_common.system.atomic_files import write_atomically
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.ports import free_port

if TYPE_CHECKING:
    from refab_common.settings import RuntimeSettings


class HttpsConfig(BaseModel):
    """The paths of a cluster's TLS files, and the names by which this machine and others reach it."""

    certificate: str
    key: str
    authority: str | None
    local_host: str
    public_host: str

    @property
    def variables(self) -> dict[str, str]:
        """The paths are absolute, because the cluster's processes do not run in the folder of `refab up`."""
        paths = {"REFAB_TLS_CERT": self.certificate, "REFAB_TLS_KEY": self.key, "REFAB_TLS_CA": self.authority}
        return {name: path for name, path in paths.items() if path}


class ClusterIdentity(BaseModel):
    """The content of a home's `identity.json`. Only a holder of the home's lock saves it."""

    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    token: str = Field(default_factory=lambda: secrets.token_hex(24))
    gateway_port: int = 0
    https: HttpsConfig | None = None
    nats_port: int = 0

    @classmethod
    def load(cls, home: HomePaths) -> "ClusterIdentity":
        try:
            return cls.model_validate_json(home.identity.read_bytes())
        except (FileNotFoundError, ValueError):
            return cls()

    def save(self, home: HomePaths) -> None:
        write_atomically(home.identity, self.model_dump_json(), sync=False)

    def take_free_ports(self) -> None:
        self.nats_port = free_port(self.nats_port)
        self.gateway_port = free_port(self.gateway_port, besides=self.nats_port)

    def mark(self, home: HomePaths) -> str:
        """The value by which this home's processes are recognised in their environment.

        It includes the folder's inode, so that a copy of a home does not take the original's processes for its own.
        """
        return f"{self.id}-{home.local.stat().st_ino}"

    @property
    def url(self) -> str:
        origin = f"https://{self.https.local_host}" if self.https else "http://127.0.0.1"
        return f"{origin}:{self.gateway_port}"

    @property
    def public_url(self) -> str:
        origin = f"https://{self.https.public_host}" if self.https else f"http://{socket.gethostname()}"
        return f"{origin}:{self.gateway_port}"

    @property
    def nats_url(self) -> str:
        origin = f"tls://{self.https.local_host}" if self.https else "nats://127.0.0.1"
        return f"{origin}:{self.nats_port}"


def bus_settings(home: HomePaths) -> "RuntimeSettings":
    """The settings with which this process can connect to the home's bus, with a service's rights."""
    from refab_common.settings import RuntimeSettings  # `refab status` should not have to import it.

    identity = ClusterIdentity.load(home)
    authority = identity.https and identity.https.authority
    where = {"nats_url": identity.nats_url, "nats_credentials": home.bus_secrets / "service.creds", "tls_ca": authority}
    return RuntimeSettings.model_validate(where)
