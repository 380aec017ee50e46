"""Trades a credential of an earlier release, which reads every event, for one that reads only this node's events."""

import asyncio
import logging
import os
from pathlib import Path

from refab_common.bus.credentials import Credential
from refab_common.bus.rpc import ask
from refab_common.bus.streams import Session
from refab_common.contracts.requests.credentials import (
    GetRestrictedCredential,
    ProvenCredential,
    RevokeEarlierCredentials,
)
from refab_common.errors import RefabError, Unreachable
from refab_common.settings import RuntimeSettings
from refab_common.system.atomic_files import write_atomically
from refab_common.system.processes import LOCAL_CLUSTER_MARK
from refab_common.system.threads import in_thread

LONGEST_PAUSE_SECONDS = 5.0
ADMISSION_SECONDS = 20.0
"""A bus refuses restricted credentials until an upgraded gateway has told it of them. A new worker waits so long."""
LOCAL_ADMISSION_SECONDS = 3600.0
"""`refab up` starts its workers together with the gateway, and gives up by itself if that is too slow.

Its workers must wait for longer than it does, because a worker that believes a refusal ends the jobs that were kept.
"""

log = logging.getLogger(__name__)


def seconds_to_await_admission(settings: RuntimeSettings) -> float:
    """Says for how long after its start a worker that the bus has never admitted ignores a refusal."""
    path = settings.nats_credentials
    if not (path and Credential.read(path).is_restricted):
        return 0
    return LOCAL_ADMISSION_SECONDS if LOCAL_CLUSTER_MARK in os.environ else ADMISSION_SECONDS


async def restrict_credential(settings: RuntimeSettings, session: Session) -> None:
    """Runs once in each session, because a restore of the gateway's database can bring back a revoked credential.

    If the trade fails, the worker goes on with the credential that it has.
    """
    if not (path := settings.nats_credentials):
        return None
    pause = 0.05
    while True:
        try:
            return await _trade(path, session)
        except Unreachable:
            await asyncio.sleep(pause)
            pause = min(1.2 * pause, LONGEST_PAUSE_SECONDS)
        except (RefabError, OSError) as error:
            log.warning("the credential %s, or an earlier one, can still read every event: %s", path, error)
            return None


async def _trade(path: Path, session: Session) -> None:
    credential = Credential.read(path)
    if not credential.is_of_a_worker:
        return
    if not credential.is_restricted:
        reply = await ask(session.client, GetRestrictedCredential(credential=_proven(credential)), retry_timeout=0)
        credential = Credential(reply.jwt, credential.key)
        await in_thread(write_atomically, path.resolve(), credential.text)
        log.info("replaced %s with a credential that reads only this node's events", path)
    # The bus then closes the connections that were made with the old credential, and the new ones read the file again.
    await ask(session.client, RevokeEarlierCredentials(credential=_proven(credential)), retry_timeout=0)


def _proven(credential: Credential) -> ProvenCredential:
    return ProvenCredential(jwt=credential.jwt, proof=credential.key.sign(credential.jwt.encode()).hex())
