"""Who has been given a bus credential, and keeping NATS told of those that are revoked."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from pathlib import Path

from nats.aio.client import Client, RawCredentials
from pydantic import Field

from refab_common.bus.connection import BUS_ERRORS, connect
from refab_common.bus.issuer import Issuer
from refab_common.bus.join_tokens import JoinTokenClaims
from refab_common.bus.permissions import Role
from refab_common.contracts.base import Model
from refab_common.contracts.pools import EndedPilots, FindEndedPilots
from refab_common.errors import RefabError, Refused, Unreachable
from refab_common.settings import RuntimeSettings
from refab_gateway.auth.ledger import Ledger

CHECK_SECONDS = 2.0
PILOTS_AT_ONCE = 5000

log = logging.getLogger(__name__)


class Holder(Model):
    public_key: str
    issued_at: int
    """For a revoked key: its JWTs are void up to this time."""
    expires_at: int | None = None
    pilot: str = ""


class UsedToken(Model):
    keys: tuple[str, ...] = ()
    expires_at: int
    void: bool = False


class Roll(Model):
    holders: dict[str, Holder] = Field(default_factory=dict)
    """By `worker:NODE` or `observer:NAME`."""
    revoked: dict[str, Holder] = Field(default_factory=dict)
    """By public key."""
    tokens: dict[str, UsedToken] = Field(default_factory=dict)
    revised_at: int = 2
    """Rises with each revocation, since servers that compare their copies keep the later one."""

    def current(self, now: int) -> "Roll":
        """A copy, without what has expired."""
        kept = {
            part: {key: it for key, it in getattr(self, part).items() if (it.expires_at or now) >= now}
            for part in ("holders", "revoked", "tokens")
        }
        return self.model_copy(update=kept)


class Hosts:
    def __init__(self, folder: Path, runtime: RuntimeSettings, issuer_file: Path | None) -> None:
        self._ledger, self._runtime = Ledger(folder / "hosts.json", Roll), runtime
        self._issuer = issuer_file and Issuer.read(issuer_file)
        self._telling = asyncio.Lock()

    @property
    def issuer(self) -> Issuer:
        if not self._issuer:
            raise Refused("this gateway cannot give out bus credentials; set its REFAB_NATS_ISSUER")
        return self._issuer

    def holders(self) -> dict[str, Holder]:
        return self._ledger.read().current(int(time.time())).holders

    def holds(self, who: str) -> bool:
        return who in self._ledger.read().holders

    async def enrol(
        self, role: Role, name: str, public_key: str, lasting: float | None, token_claims: JoinTokenClaims | None = None
    ) -> tuple[str, Holder]:
        """Returns the JWT. The name is then this key's until it is removed."""
        kind = "observer" if role == "observer" else "worker"
        issuer, who, now = self.issuer, f"{kind}:{name}", int(time.time())

        def edit(old: Roll) -> Roll:
            roll = old.current(now)
            if (holder := roll.holders.get(who)) and holder.public_key != public_key:
                raise name_is_taken(name, kind)
            if not holder and any(other.public_key == public_key for other in roll.holders.values()):
                raise Refused("this key is enrolled under another name")
            if token_claims and not token_claims.pilot:  # The provisioner counts a pilot's workers.
                roll.tokens[token_claims.id] = _spent(roll.tokens.get(token_claims.id), token_claims, public_key)
            revoked = roll.revoked.get(public_key)
            roll.holders[who] = holder or Holder(
                public_key=public_key,
                issued_at=max(now, revoked.issued_at + 1) if revoked else now,
                expires_at=None if lasting is None else int(now + lasting) + 1,
                pilot=token_claims.pilot if token_claims else "",
            )
            return roll

        holder = (await self._ledger.change(edit)).holders[who]
        return issuer.user_jwt(role, name, public_key, holder.issued_at, holder.expires_at), holder

    async def revoke(self, whom: Collection[str]) -> None:
        """Returns once the bus has cut them off. A worker that is not on the roll was set up with the cluster."""
        issuer, now = self.issuer, int(time.time())

        def edit(old: Roll) -> Roll:
            roll = old.current(now)
            for who in whom:
                set_up = issuer.key_of_worker(who.removeprefix("worker:")).public
                holder = roll.holders.pop(who, None) or old.holders.get(who) or Holder(public_key=set_up, issued_at=now)
                earlier = roll.revoked.get(key := holder.public_key, holder)
                roll.revoked[key] = Holder(
                    public_key=key,
                    issued_at=max(now, holder.issued_at),
                    expires_at=holder.expires_at and earlier.expires_at and max(holder.expires_at, earlier.expires_at),
                )
                for id, used in roll.tokens.items():
                    if key in used.keys:  # Or the host could come back under another name.
                        roll.tokens[id] = used.model_copy(update={"void": True})
            return roll.model_copy(update={"revised_at": max(now, roll.revised_at + 1)})

        await self._ledger.change(edit)
        await self._tell_the_bus()

    async def watch(self, bus: Client, ask: Callable[[FindEndedPilots], Awaitable[EndedPilots]]) -> None:
        """Ends pilots' credentials. A bus that has come back may have lost its store, so it is told again."""
        told, complaint = None, ""
        while self._issuer:
            try:
                roll = self._ledger.read()
                if bus.is_connected and (news := (roll.revised_at, bus.stats["reconnects"])) != told:
                    await self._tell_the_bus()
                    told = news
                with suppress(Unreachable):
                    await self._end_pilots(roll, ask)
                complaint = ""
            except RefabError as error:
                if complaint != (complaint := str(error)):
                    log.error("%s", error)
            await asyncio.sleep(CHECK_SECONDS)

    async def _end_pilots(self, roll: Roll, ask: Callable[[FindEndedPilots], Awaitable[EndedPilots]]) -> None:
        pilots, ended = sorted({holder.pilot for holder in roll.holders.values()} - {""}), set[str]()
        for start in range(0, len(pilots), PILOTS_AT_ONCE):
            ended.update((await ask(FindEndedPilots(among=tuple(pilots[start : start + PILOTS_AT_ONCE])))).pilots)
        if whom := [who for who, holder in self._ledger.read().holders.items() if holder.pilot in ended]:
            await self.revoke(whom)

    async def _tell_the_bus(self) -> None:
        """One at a time: a server believes the list that it is sent last, even if that is an older one."""
        async with self._telling:
            await self._send(self._ledger.read())

    async def _send(self, roll: Roll) -> None:
        revoked = {key: holder.issued_at for key, holder in roll.revoked.items()}
        account = self.issuer.account_jwt(revoked, roll.revised_at)
        credential = RawCredentials(self.issuer.system_credential().text)
        try:
            async with await connect(self._runtime, "gateway revocations", user_credentials=credential) as system:
                answer = json.loads((await system.request("$SYS.REQ.CLAIMS.UPDATE", account.encode(), 5)).data)
        except (*BUS_ERRORS, OSError) as error:
            raise Unreachable(f"the bus has not been told who is revoked ({error}); the gateway tries on") from None
        if problem := answer.get("error"):
            raise RefabError(f"the bus did not take the list of who is revoked: {problem.get('description')}")


def name_is_taken(name: str, kind: str = "worker") -> Refused:
    if kind == "observer":
        return Refused(f"there is an observer {name} already; `refab observers remove {name}` frees the name")
    return Refused(f"another host is node {name}; choose another --node, or free it with `refab nodes remove {name}`")


def _spent(used: UsedToken | None, token_claims: JoinTokenClaims, public_key: str) -> UsedToken:
    used = used or UsedToken(expires_at=token_claims.expires_at)
    if used.void:
        raise Refused("a host that joined with this token was removed; `refab nodes join-token` makes a new one")
    if public_key in used.keys:
        return used
    if len(used.keys) >= token_claims.hosts:
        raise Refused("the join token is spent; `refab nodes join-token --hosts N` makes one for several hosts")
    return used.model_copy(update={"keys": (*used.keys, public_key)})
