"""The secrets and ports that a home keeps from one start to the next."""

import secrets

from pydantic import BaseModel, Field

from refab_cli.local.files import write_private
from refab_cli.local.home import Home
from refab_cli.local.ports import free_port


class Identity(BaseModel):
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    token: str = Field(default_factory=lambda: secrets.token_hex(24))
    nats_token: str = Field(default_factory=lambda: secrets.token_hex(24))
    gateway_port: int = 0
    nats_port: int = 0

    @classmethod
    def load(cls, home: Home) -> "Identity":
        try:
            return cls.model_validate_json(home.identity.read_bytes())
        except (FileNotFoundError, ValueError):
            return cls()

    def save(self, home: Home) -> None:
        write_private(home.identity, self.model_dump_json())

    def take_free_ports(self) -> None:
        self.nats_port = free_port(self.nats_port)
        self.gateway_port = free_port(self.gateway_port, besides=self.nats_port)

    def mark(self, home: Home) -> str:
        # With the inode, a copy of a home does not claim the original's processes.
        return f"{self.id}-{home.local.stat().st_ino}"

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.gateway_port}"

    @property
    def nats_url(self) -> str:
        return f"nats://{self.nats_token}@127.0.0.1:{self.nats_port}"
