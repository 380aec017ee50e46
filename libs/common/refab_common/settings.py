"""The settings that every process has, and how any settings are read. Each field is a REFAB_* variable."""

from pathlib import Path
from typing import TypeVar

from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from refab_common.contracts.base import Duration, Model
from refab_common.errors import BadInput
from refab_common.storage.formats import claim_folder

Settings = TypeVar("Settings", bound=Model)


class RuntimeSettings(Model):
    """Where a process finds the bus and its storage, and how long it keeps what it has published."""

    nats_url: str = "nats://127.0.0.1:4222"
    """The URLs of the bus's servers, joined by commas. `tls://` in place of `nats://` demands TLS."""
    nats_credentials: Path | None = None
    tls_ca: Path | None = None
    """The certificate authority of the bus. Without one, the system's authorities are trusted."""
    stream_replicas: int = Field(default=1, ge=1, le=5)
    data_dir: Path = Path("refab-data")
    database_url: str | None = None
    """`{service}` in it stands for the service's name. Without a URL, SQLite in the data folder is used."""
    event_retention: Duration = 30 * 86400.0
    outbox_retention: Duration = 3600.0
    snapshot_interval: Duration = Field(default=6 * 3600.0, gt=0)
    heartbeat_interval: Duration = 5.0
    allow_root_jobs: bool = False
    """Whether a worker or a workflow service that runs as root works for users who are mapped to root."""
    pulse_file: Path | None = None
    """A file that is touched every few seconds while the process is healthy, for a container's health check."""

    @property
    def nats_urls(self) -> list[str]:
        return self.nats_url.replace(",", " ").split()

    def folder_of(self, name: str) -> Path:
        """Returns the data folder of a service or a worker, after creating it or checking its format."""
        folder = self.data_dir.absolute() / name.replace(":", ".")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        claim_folder(folder)
        return folder


def from_environment(kind: type[Settings]) -> Settings:
    """Reads settings from the REFAB_* variables.

    The settings themselves are plain models, so a core that is made in a test or a replay never sees the environment.
    """
    config = SettingsConfigDict(env_prefix="REFAB_", env_ignore_empty=True, frozen=True)
    readable = type(kind.__name__, (BaseSettings, kind), {"model_config": config, "__module__": __name__})
    try:
        return kind.model_validate(EnvSettingsSource(readable)())
    except ValidationError as error:
        problems = [f"REFAB_{str(problem['loc'][0]).upper()}: {problem['msg']}" for problem in error.errors()]
        raise BadInput("; ".join(problems).replace("Value error, ", "")) from None
