"""Calls the admission webhook. docs/operations/admission-webhook.md describes the request and the reply."""

import hmac
import json
import logging
import ssl
import time
from collections.abc import Sequence
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, FilePath, StrictBool, ValidationError

from refab_common.contracts.base import Duration, Model, Text, UserModel, rfc3339
from refab_common.errors import BadInput, Refused, Unreachable
from refab_common.limits import LARGEST_BODY
from refab_common.validation import describe_errors

NAME = "the site's admission webhook"
SIGNATURE_HEADER = "Refab-Signature"
SHORTEST_SECRET = 16

log = logging.getLogger(__name__)


class AdmissionSettings(Model):
    """The gateway's REFAB_ADMISSION_* variables."""

    admission_url: str | None = Field(default=None, pattern=r"^https?://[^\s/]+", repr=False)
    admission_secret: str = Field(default="", repr=False)
    """The key with which each request is signed."""
    admission_timeout: Duration = Field(default=3.0, gt=0, le=4)
    """The workflow service waits for the gateway for 5 s, and that includes this time."""
    admission_when_down: Literal["refuse", "allow"] = "refuse"
    admission_ca: FilePath | None = None
    """The certificate of the authority that has signed the webhook's, if the system does not trust it."""

    @property
    def summary(self) -> dict[str, str]:
        """For the audit log. A URL's path and user may hold a secret, so only its host is given."""
        host = self.admission_url and urlsplit(self.admission_url).netloc.rpartition("@")[2]
        return {"admission_webhook": host, "admission_when_down": self.admission_when_down} if host else {}


class Verdict(UserModel):
    """The webhook's answer about one job."""

    allowed: StrictBool
    message: Text | None = None
    """The reason for a refusal or for the changes, or else a warning."""
    changes: dict[str, Any] | None = None
    """New values for fields of the spec."""
    for_any_spec: StrictBool = False
    """The changes that were asked about are allowed whatever else a job's spec says."""


class _Reply(UserModel):
    jobs: list[Verdict]


class WebhookDown(Unreachable):
    """The webhook could not be reached, was too slow, or answered with another status than 200."""


class AdmissionWebhook:
    """The gateway's connection to the webhook."""

    def __init__(self, settings: AdmissionSettings) -> None:
        import aiohttp  # It is slow to import, and most clusters have no webhook.

        if len(settings.admission_secret) < SHORTEST_SECRET:
            raise BadInput(
                f"REFAB_ADMISSION_URL needs a REFAB_ADMISSION_SECRET of at least {SHORTEST_SECRET} characters, "
                "such as the output of `openssl rand -hex 24`"
            )
        try:
            tls = ssl.create_default_context(cafile=settings.admission_ca)
        except OSError as error:
            raise BadInput(f"REFAB_ADMISSION_CA: {settings.admission_ca} is not a PEM certificate ({error})") from None
        self._settings = settings
        self.allows_when_down = settings.admission_when_down == "allow"
        # Each call has its own connection. One that the webhook has closed while it was idle would count as an outage.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, force_close=True),
            timeout=aiohttp.ClientTimeout(total=settings.admission_timeout),
        )
        self._client_error = aiohttp.ClientError
        self._last_problem = ""

    async def aclose(self) -> None:
        await self._session.close()

    async def ask(self, about: dict[str, Any], jobs: Sequence[dict[str, Any]]) -> list[Verdict]:
        """Returns a verdict for each job. A reply that makes no sense is a refusal, since it may have meant one."""
        body = json.dumps({"version": 1, "sent_at": rfc3339(time.time()), **about, "jobs": jobs}).encode()
        answer = await self._post(body)
        try:
            verdicts = _Reply.model_validate_json(answer).jobs
        except ValidationError as error:
            raise self.wrong_reply(describe_errors(error)) from None
        if len(verdicts) != len(jobs):
            raise self.wrong_reply(f"it answered about {len(verdicts)} jobs, and was asked about {len(jobs)}")
        self._last_problem = ""
        return verdicts

    def wrong_reply(self, cause: str) -> Refused:
        self._log_once(f"gave a wrong reply: {cause}")
        return Refused(f"{NAME} gave a reply that Refab cannot use ({cause}); tell an operator")

    async def _post(self, body: bytes) -> bytes:
        signature = hmac.new(self._settings.admission_secret.encode(), body, "sha256").hexdigest()
        headers = {"Content-Type": "application/json", SIGNATURE_HEADER: f"sha256={signature}"}
        url = self._settings.admission_url or ""
        try:
            async with self._session.post(url, data=body, headers=headers, allow_redirects=False) as response:
                if response.status != 200:
                    raise self._down(f"it answered with HTTP {response.status}")
                answer = bytearray()
                async for chunk in response.content.iter_any():
                    answer += chunk
                    if len(answer) > LARGEST_BODY:
                        raise self.wrong_reply(f"it is over {LARGEST_BODY} bytes long")
                return bytes(answer)
        except TimeoutError:
            raise self._down(f"it did not answer within {self._settings.admission_timeout:g} s") from None
        except self._client_error as error:  # Its message may quote the URL, which users must not see.
            raise self._down(f"the connection failed with {type(error).__name__}") from None

    def _down(self, cause: str) -> WebhookDown:
        self._log_once(f"is down: {cause}")
        return WebhookDown(f"{NAME} is down ({cause}), so this was not accepted; try again later, or tell an operator")

    def _log_once(self, problem: str) -> None:
        if problem != self._last_problem:
            log.warning("the admission webhook %s", problem)
        self._last_problem = problem
