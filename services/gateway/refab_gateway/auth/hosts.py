"""Gives hosts and observers their credentials for the bus, revokes them, and tells NATS which keys are revoked."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nats.aio.client import Client, RawCredentials
from sqlalchemy import Connection, insert, select

from refab_common.bus.connection import BUS_ERRORS, connect
from refab_common.bus.issuer import Issuer, WorkerClaims
from refab_common.bus.join_tokens import JoinTokenClaims
from refab_common.bus.permissions import Role
from refab_common.contracts.base import Done
from refab_common.contracts.pools import EndedPilots, FindEndedPilots
from refab_common.contracts.requests.credentials import (
    GetRestrictedCredential,
    ProvenCredential,
    RestrictedCredential,
    RevokeEarlierCredentials,
)
from refab_common.errors import DatabaseAway, RefabError, Refused, Unreachable
from refab_common.settings import RuntimeSettings
from refab_gateway.storage import bus_keys
from refab_gateway.storage.bus_keys import Enrolment, Kind
from refab_gateway.storage.database import GatewayDatabase
from refab_gateway.storage.tables import enrolments, lock_for_writing, restricted_keys, revoked_keys, state

CHECK_SECONDS = 2.0
PILOTS_AT_ONCE = 5000
"""How many pilots one request to the provisioner asks about."""

AskProvisioner = Callable[[FindEndedPilots], Awaitable[EndedPilots]]

log = logging.getLogger(__name__)


class Revocations(NamedTuple):
    """The list that NATS is sent: for each revoked key, the time up to which its credentials are refused."""

    revised_at: int
    keys: dict[str, int]


class Hosts:
    """The hosts and observers that are enrolled on the bus, and the keys that are revoked.

    Both are kept in the gateway's database. NATS checks a credential by its signature alone, so it must be sent the
    whole list of revoked keys after each revocation, and again whenever it may have lost that list.
    """

    def __init__(
        self,
        database: GatewayDatabase,
        runtime: RuntimeSettings,
        issuer_file: Path | None,
        unrestricted_joins: bool = True,
    ) -> None:
        self._unrestricted_joins = unrestricted_joins
        self._database = database
        self._runtime = runtime
        self._issuer = issuer_file and Issuer.read(issuer_file)
        self._sending = asyncio.Lock()
        self._revocations: Revocations | None = None
        """The list as it was last read. It is sent to a bus that restarts while the database cannot be reached."""
        self._has_told_bus = False
        """A bus that an earlier release has set up refuses restricted credentials until it is sent the list."""

    @property
    def issuer(self) -> Issuer:
        """The holder of the secret that signs credentials for the bus."""
        if not self._issuer:
            raise Refused("this gateway cannot give out bus credentials; set its REFAB_NATS_ISSUER")
        return self._issuer

    async def observers(self) -> list[Enrolment]:
        return await self._database.run(partial(bus_keys.find_unexpired, kind="observer", now=int(time.time())))

    async def is_enrolled(self, kind: Kind, name: str) -> bool:
        if "\0" in name:  # It comes from a URL's path, and PostgreSQL takes no NUL.
            return False
        return bool(await self._database.run(partial(bus_keys.find_named, kind=kind, name=name)))

    async def enrol(
        self,
        role: Role,
        name: str,
        public_key: str,
        valid_for: float | None,
        claims: JoinTokenClaims | None = None,
        restricted: bool = False,
    ) -> tuple[str, Enrolment]:
        """Returns the signed credential (a JWT) and the enrolment. `claims` is the content of a host's join token.

        The name then belongs to this key until it is removed or expires.
        """
        kind: Kind = "observer" if role == "observer" else "worker"
        pilot = claims.pilot if claims and claims.pilot else None
        issuer = self.issuer
        now = int(time.time())
        if kind == "worker" and not (restricted or self._unrestricted_joins):
            raise Refused("this cluster admits no worker that needs to read every event; upgrade Refab on that host")

        def find_or_add(connection: Connection) -> Enrolment:
            bus_keys.delete_expired(connection, now)
            existing = bus_keys.find_named(connection, kind, name)
            if existing and existing.public_key != public_key:
                raise name_is_taken(name, kind)
            if not existing and bus_keys.find(connection, enrolments.c.public_key == public_key):
                raise Refused("this key is enrolled under another name")
            if existing and not restricted and bus_keys.restricted_since(connection, public_key):
                raise Refused(
                    f"node {name} has been upgraded, and an earlier release cannot use its credential; "
                    f"upgrade Refab on that host, or run `refab nodes remove {name}` and join again"
                )
            if claims and not pilot:  # The provisioner counts a pilot's workers.
                bus_keys.use_join_token(connection, claims, public_key)
            if existing:
                return existing
            revoked_at = bus_keys.revoked_up_to(connection, public_key)
            expires_at = None if valid_for is None else int(now + valid_for) + 1
            enrolment = Enrolment(kind, name, public_key, max(now, revoked_at + 1), expires_at, pilot)
            connection.execute(insert(enrolments), enrolment._asdict())
            if restricted:
                bus_keys.note_restricted(connection, public_key, enrolment.issued_at + 1, expires_at)
            return enrolment

        def transaction(connection: Connection) -> tuple[Enrolment, int]:
            enrolment = find_or_add(connection)
            if not restricted:
                return enrolment, enrolment.issued_at
            # An earlier release's restore may have brought back a date that was revoked before the host joined again.
            return enrolment, max(enrolment.issued_at + 1, bus_keys.restricted_since(connection, public_key))

        enrolment, issued_at = await self._database.write(transaction)
        return issuer.user_jwt(role, name, public_key, issued_at, enrolment.expires_at, restricted), enrolment

    async def restricted_form_of(self, query: GetRestrictedCredential) -> RestrictedCredential:
        """It needs no check for a removed host, since a removal also revokes the credential that this returns."""
        old = self._verify(query.credential)
        if old.restricted:
            raise Refused("this credential is restricted already")
        if not self._has_told_bus:  # A worker that the bus refuses takes itself for removed, and ends its jobs.
            raise Unreachable("the gateway has not yet told the bus to accept restricted credentials")
        jwt = self.issuer.user_jwt(old.role, old.node, old.public_key, old.issued_at + 1, old.expires_at, True)
        return RestrictedCredential(jwt=jwt)

    async def revoke_earlier_credentials(self, query: RevokeEarlierCredentials) -> Done:
        """`watch` tells the bus, so that many hosts that are upgraded together share one update."""
        new = self._verify(query.credential)
        if not new.restricted:
            raise Refused("this credential is not restricted")

        def is_due(connection: Connection) -> bool:
            latest = max(
                bus_keys.restricted_since(connection, new.public_key),
                bus_keys.revoked_up_to(connection, new.public_key),
            )
            return latest < new.issued_at

        def transaction(connection: Connection) -> None:
            if is_due(connection):
                bus_keys.revoke_key(connection, new.public_key, new.issued_at - 1, new.expires_at)
                bus_keys.note_restricted(connection, new.public_key, new.issued_at, new.expires_at)
                bus_keys.note_revision(connection, int(time.time()))

        if await self._database.run(is_due):  # Every worker asks after each reconnection, and then nothing is due.
            await self._database.write(transaction)
        return Done()

    def _verify(self, credential: ProvenCredential) -> WorkerClaims:
        return self.issuer.verify_worker(credential.jwt, bytes.fromhex(credential.proof))

    async def workers_and_restricted_keys(self) -> tuple[list[Enrolment], set[str]]:
        def read(connection: Connection) -> tuple[list[Enrolment], set[str]]:
            workers = bus_keys.find_unexpired(connection, "worker", int(time.time()))
            return workers, set(connection.scalars(select(restricted_keys.c.public_key)))

        return await self._database.run(read)

    async def revoke(self, kind: Kind, name: str) -> None:
        """Returns once the bus has disconnected the host or observer."""
        # A worker that was set up with the cluster never enrolled. Its key is derived from its name.
        not_enrolled = Enrolment(kind, name, self.issuer.key_of_worker(name).public, issued_at=0)
        await self._revoke_all(lambda connection: [bus_keys.find_named(connection, kind, name) or not_enrolled])

    async def _revoke_all(self, choose: Callable[[Connection], list[Enrolment]]) -> None:
        now = int(time.time())

        def transaction(connection: Connection) -> None:
            revoked = choose(connection)
            bus_keys.delete_expired(connection, now)
            for enrolment in revoked:
                bus_keys.revoke(connection, enrolment, now)
            bus_keys.note_revision(connection, now)

        await self._database.write(transaction)
        async with self._sending:
            await self._send(await self._read_revocations())

    async def watch(self, bus: Client, ask: AskProvisioner) -> None:
        """Revokes the workers of pilots that have ended, and sends the list again when it changes or NATS restarts."""
        last_sent = None
        last_error = ""
        has_dated_account = False
        while self._issuer:
            try:
                async with self._sending:
                    with suppress(DatabaseAway):
                        if not has_dated_account:
                            await self._database.run(_date_account)
                            has_dated_account = True
                        await self._read_revocations()
                    situation = (self._revocations, bus.stats["reconnects"])
                    if self._revocations and bus.is_connected and situation != last_sent:
                        await self._send(self._revocations)
                        last_sent = situation
                with suppress(Unreachable):
                    await self._revoke_ended_pilots(ask)
                last_error = ""
            except RefabError as error:
                if str(error) != last_error:
                    log.error("%s", error)
                last_error = str(error)
            await asyncio.sleep(CHECK_SECONDS)

    async def _revoke_ended_pilots(self, ask: AskProvisioner) -> None:
        query = select(enrolments.c.pilot).where(enrolments.c.pilot.is_not(None)).distinct()
        pilots = await self._database.run(lambda connection: tuple(connection.scalars(query)))
        for start in range(0, len(pilots), PILOTS_AT_ONCE):
            if ended := (await ask(FindEndedPilots(among=pilots[start : start + PILOTS_AT_ONCE]))).pilots:
                await self._revoke_all(partial(bus_keys.find, condition=enrolments.c.pilot.in_(ended)))

    async def _read_revocations(self) -> Revocations:
        """The caller holds `_sending`, because a server believes the list that it is sent last, even an older one."""

        def read(connection: Connection) -> Revocations:
            revised_at = connection.execute(select(state.c.keys_revised_at)).scalar_one()
            if self._revocations and self._revocations.revised_at == revised_at:
                return self._revocations
            rows = connection.execute(select(revoked_keys))
            return Revocations(revised_at, {row.public_key: row.revoked_at for row in rows})

        self._revocations = await self._database.run(read)
        return self._revocations

    async def _send(self, revocations: Revocations) -> None:
        account = self.issuer.account_jwt(revocations.keys, revocations.revised_at)
        credential = RawCredentials(self.issuer.system_credential().text)
        try:
            async with await connect(self._runtime, "gateway revocations", user_credentials=credential) as system:
                answer = json.loads((await system.request("$SYS.REQ.CLAIMS.UPDATE", account.encode(), 5)).data)
        except (*BUS_ERRORS, OSError) as error:
            raise Unreachable(f"the bus has not been told who is revoked ({error}); the gateway tries on") from None
        if problem := answer.get("error"):
            raise RefabError(f"the bus did not take the list of who is revoked: {problem.get('description')}")
        self._has_told_bus = True


def _date_account(connection: Connection) -> None:
    """The account also holds the roles' permissions, which this release may have changed.

    Under the same date as before, a NATS server that missed the new version could pass the old one back to the others.
    """
    lock_for_writing(connection)
    bus_keys.note_revision(connection, int(time.time()))


def name_is_taken(name: str, kind: Kind = "worker") -> Refused:
    if kind == "observer":
        return Refused(f"there is an observer {name} already; `refab observers remove {name}` frees the name")
    return Refused(f"another host is node {name}; choose another --node, or free it with `refab nodes remove {name}`")
