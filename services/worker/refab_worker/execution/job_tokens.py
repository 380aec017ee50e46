"""Gives each attempt a token for the gateway, and tells it where the gateway is."""

import base64
import hashlib
import re
import secrets
from collections.abc import Iterable
from pathlib import Path

from pydantic import Field

from refab_common.contracts.base import Model
from refab_common.contracts.jobs import Run
from refab_common.contracts.requests.job_tokens import JOB_TOKEN_PREFIX, GetJobTokenDigest, JobTokenDigest
from refab_common.system.atomic_files import write_atomically

KEY_FILE = "job-tokens.key"
LONGEST_AUTHORITY = 32_000
"""The most characters of certificates that go in a variable. Linux limits a variable to 128 KiB."""


class JobTokenSettings(Model):
    gateway_urls: str = Field(default="", pattern=r"^(https?://[^\s,]+(, ?|$))*$")
    """The gateway's addresses as this node's jobs reach it, joined by commas."""


class JobTokens:
    """Derives the tokens of this node's attempts from a key that only this worker has.

    Nothing is stored or sent for a token until a job uses it. The key is kept in a file, because jobs outlive a
    restart of their worker.
    """

    def __init__(self, folder: Path, settings: JobTokenSettings, authority: Path | None) -> None:
        if not (folder / KEY_FILE).exists():
            write_atomically(folder / KEY_FILE, secrets.token_bytes(32))
        self._key = (folder / KEY_FILE).read_bytes()
        urls = settings.gateway_urls.replace(" ", "")
        self.variables = {
            "REFAB_JOB_GATEWAY": urls or None,
            "REFAB_JOB_CA": _describe_authority(authority) if authority and "https://" in urls else None,
        }
        """What every job needs beside its token. None removes a variable that the job would inherit."""

    def by_job(self, runs: Iterable[Run]) -> dict[str, str]:
        return {run.job: self._token(run.job, run.ticket) for run in runs}

    def digest(self, query: GetJobTokenDigest) -> JobTokenDigest:
        return JobTokenDigest(digest=hashlib.sha256(self._token(query.job, query.ticket).encode()).hexdigest())

    def _token(self, job: str, ticket: int) -> str:
        attempt = f"{JOB_TOKEN_PREFIX}{job}_{ticket}"
        return f"{attempt}_{hashlib.blake2s(attempt.encode(), key=self._key, digest_size=24).hexdigest()}"


def _describe_authority(file: Path) -> str:
    """Returns the certificates as DER in base64, or the file's path if they are too many for a variable.

    The content is preferred, because a job in a container or of another Unix user may not be able to read the file.
    """
    blocks = re.findall(rb"-----BEGIN CERTIFICATE-----(.*?)-----END CERTIFICATE-----", file.read_bytes(), re.S)
    encoded = base64.b64encode(b"".join(map(base64.b64decode, blocks))).decode()
    return encoded if 0 < len(encoded) <= LONGEST_AUTHORITY else str(file.absolute())
