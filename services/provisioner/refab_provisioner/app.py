"""The provisioner service: its core, joined to the sites."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from pydantic import Field

from refab_common.bus.join_tokens import signing_secret
from refab_common.bus.wire import Span, type_in
from refab_common.contracts.base import Done, Duration, Model
from refab_common.contracts.events import JobExited, JobStarted
from refab_common.contracts.pools import CheckPool, EndedPilots, FindEndedPilots, ListPools, Pool, Pools
from refab_common.core import handles
from refab_common.errors import RefabError
from refab_common.runtime.process import serve_terms
from refab_common.runtime.service import Service
from refab_common.settings import RuntimeSettings, from_environment
from refab_provisioner.domain import records
from refab_provisioner.domain.core import ProvisionerCore
from refab_provisioner.domain.sizing import slots
from refab_provisioner.site import Site, printable

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class SiteSettings(Model):
    join_urls: str = ""
    """The gateway as pilots reach it, for pools that name no address. Several are joined by commas."""
    pool_poll_interval: Duration = Field(default=10.0, gt=0)
    pool_log_interval: Duration = Field(default=60.0, gt=0)


class Provisioner(Service[ProvisionerCore]):
    def __init__(self, core: ProvisionerCore, runtime: RuntimeSettings, settings: SiteSettings) -> None:
        super().__init__(core, runtime)
        self._own = settings
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """By pool, so that no cancel or listing overtakes a submission."""
        self._withdrawing: set[str] = set()
        self._watched: set[str] = set()

    def deliver(self, subject: str, span: Span, data: bytes) -> None:
        """The jobs of other workers are not even parsed."""
        of_jobs = type_in(subject) in (JobStarted.type, JobExited.type)
        if not of_jobs or self.core.pilot_on(span.source.partition("/")[0].removeprefix("worker:")):
            super().deliver(subject, span, data)

    @handles
    async def list_pools(self, query: ListPools) -> Pools:
        views = (self.core.view(pool) for _, pool in sorted(self.core.pools.items()))
        shape, images = query.suiting, self.core.images.values()
        return Pools(pools=tuple(view for view in views if not shape or slots(view.spec, shape, images)))

    @handles
    async def find_ended_pilots(self, query: FindEndedPilots) -> EndedPilots:
        return EndedPilots(pilots=tuple(name for name in query.among if name not in self.core.pilots))

    @handles
    async def check_pool(self, query: CheckPool) -> Done:
        await self._at(query.pool, Site.check)
        return Done()

    async def _at(self, pool: Pool, work: Callable[[Site], Result]) -> Result:
        """In a thread that a site which hangs cannot keep the process from leaving."""
        result = Future[Result]()
        addresses = self._own.join_urls.replace(",", " ").split()

        def secret() -> str:
            return signing_secret(self.settings)

        def run() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(work(Site(pool, self.folder, secret, addresses, self.settings.tls_ca)))
                except Exception as error:  # A provider may be anyone's code.
                    known = isinstance(error, RefabError)
                    result.set_exception(error if known else RefabError(f"{type(error).__name__}: {error}"))

        threading.Thread(target=run, daemon=True).start()
        return await asyncio.wrap_future(result)

    def perform(self, effects: list[object]) -> None:
        for effect in effects:
            if isinstance(effect, records.Submit):
                self.tasks.create_task(self._submit(effect))
            elif isinstance(effect, records.Withdraw) and effect.pilot not in self._withdrawing:
                self._withdrawing.add(effect.pilot)
                self.tasks.create_task(self._withdraw(effect))
        for name in self.core.pools.keys() - self._watched:
            self._watched.add(name)
            self.tasks.create_task(self._watch(name))

    async def _submit(self, order: records.Submit) -> None:
        async with self._turns[order.pool.name]:
            try:
                await self._at(order.pool, lambda site: site.submit(order))
                self.notify(records.PilotSubmitted(pilot=order.pilot))
            except RefabError as error:
                log.warning("pilot %s could not be submitted: %s", order.pilot, error)
                self.notify(records.PilotSubmitted(pilot=order.pilot, error=printable(str(error))))

    async def _withdraw(self, order: records.Withdraw) -> None:
        async with self._turns[order.pool.name]:
            try:
                stderr = await self._at(order.pool, lambda site: site.withdraw(order))
                self.notify(records.PilotWithdrawn(pilot=order.pilot, stderr=stderr))
            except RefabError as error:
                if order.regardless:  # Its provider may no longer be installed.
                    self.notify(records.PilotWithdrawn(pilot=order.pilot, stderr=printable(str(error))))
                else:
                    self.notify(records.SiteFailed(pool=order.pool.name, error=printable(str(error))))
            self._withdrawing.remove(order.pilot)

    async def _watch(self, name: str) -> None:
        """A pool without pilots leaves its site alone, but for a first look for any that it has forgotten."""
        is_first, log_at = True, time.monotonic() + self._own.pool_log_interval
        while pool := self.core.pools.get(name):
            if is_first or pool.site_error or self.core.pilots_of(name):
                await self._poll(pool)
            if time.monotonic() >= log_at:
                log_at = time.monotonic() + self._own.pool_log_interval
                log.info("%s", self.core.view(pool), extra={"pool": name})
            is_first = False
            await asyncio.sleep(min(self._own.pool_poll_interval, 1 if pool.spec.provider == "local" else 3600))
        self._watched.remove(name)

    async def _poll(self, pool: records.PoolRecord) -> None:
        name = pool.spec.name
        async with self._turns[name]:
            nodes = {pilot.name: pilot.nodes for pilot in self.core.pilots_of(name)}
            try:
                listing = await self._at(pool.spec, partial(Site.list, prefix=pool.prefix, nodes=nodes))
                exits = await self._at(pool.spec, lambda site: {pilot: len(site.exits(pilot)) for pilot in nodes})
                self.notify(records.SiteListed(pool=name, pilots=listing, exits=exits))
            except RefabError as error:
                self.notify(records.SiteFailed(pool=name, error=printable(str(error))))


async def serve(stop: asyncio.Event) -> None:
    decisions, runtime = from_environment(records.ProvisionerSettings), from_environment(RuntimeSettings)
    sites = from_environment(SiteSettings)
    await serve_terms(lambda: Provisioner(ProvisionerCore(decisions), runtime, sites), stop)
