"""The provisioner service: it runs the core, carries out its effects at each pool's site, and polls the sites."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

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
from refab_common.system.threads import Result, in_thread
from refab_provisioner.domain import records
from refab_provisioner.domain.core import ProvisionerCore
from refab_provisioner.domain.sizing import jobs_per_worker
from refab_provisioner.site_client import SiteClient, printable

log = logging.getLogger(__name__)


class SiteSettings(Model):
    """The settings that concern talking to sites. They do not affect the core's decisions."""

    join_urls: str = ""
    """The gateway's addresses as pilots reach it, joined by commas. They serve pools that name no address."""
    pool_poll_interval: Duration = Field(default=10.0, gt=0)
    pool_log_interval: Duration = Field(default=60.0, gt=0)


class Provisioner(Service[ProvisionerCore]):
    """The process around `ProvisionerCore`.

    It submits and cancels pilots as the core orders, and lists each site's queue at intervals. Every result goes back
    to the core as a notice. This class changes no record itself.

    To *withdraw* a pilot is to cancel it and remove its files.
    """

    routine_events = (JobStarted, JobExited)

    def __init__(self, core: ProvisionerCore, runtime: RuntimeSettings, settings: SiteSettings) -> None:
        super().__init__(core, runtime)
        self._site_settings = settings
        self._pool_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """A lock for each pool, so that no cancel or listing overtakes a submission."""
        self._withdrawing: set[str] = set()
        self._polled_pools: set[str] = set()

    def is_unused(self) -> bool:
        return not (self.core.pools or self.core.pilots)

    def deliver(self, subject: str, span: Span, data: bytes) -> None:
        """Drops the job events of workers that belong to no pool, before they are parsed."""
        is_job_event = type_in(subject) in (JobStarted.type, JobExited.type)
        # A worker's events have the source `worker:NODE/ID`.
        if not is_job_event or self.core.pilot_on(span.source.partition("/")[0].removeprefix("worker:")):
            super().deliver(subject, span, data)

    @handles
    async def list_pools(self, query: ListPools) -> Pools:
        views = (self.core.view(pool) for _, pool in sorted(self.core.pools.items()))
        if shape := query.suiting:
            views = (view for view in views if jobs_per_worker(view.spec, shape, self.core.images.values()))
        return Pools(pools=tuple(views))

    @handles
    async def find_ended_pilots(self, query: FindEndedPilots) -> EndedPilots:
        return EndedPilots(pilots=tuple(name for name in query.among if name not in self.core.pilots))

    @handles
    async def check_pool(self, query: CheckPool) -> Done:
        await self._call_site(query.pool, SiteClient.check)
        return Done()

    async def _call_site(self, pool: Pool, work: Callable[[SiteClient], Result]) -> Result:
        """Calls `work` with the pool's site, in a thread that cannot block the process's exit if the site hangs."""
        addresses = self._site_settings.join_urls.replace(",", " ").split()
        secret = partial(signing_secret, self.settings)
        try:
            return await in_thread(lambda: work(SiteClient(pool, self.folder, secret, addresses, self.settings.tls_ca)))
        except RefabError:
            raise
        except Exception as error:  # A provider may be anyone's code.
            raise RefabError(f"{type(error).__name__}: {error}") from error

    def perform(self, effects: list[object]) -> None:
        for effect in effects:
            if isinstance(effect, records.SubmitPilot):
                self.tasks.create_task(self._submit(effect))
            elif isinstance(effect, records.WithdrawPilot) and effect.pilot not in self._withdrawing:
                self._withdrawing.add(effect.pilot)
                self.tasks.create_task(self._withdraw(effect))
        for name in self.core.pools.keys() - self._polled_pools:
            self._polled_pools.add(name)
            self.tasks.create_task(self._poll_repeatedly(name))

    async def _submit(self, effect: records.SubmitPilot) -> None:
        async with self._pool_locks[effect.pool.name]:
            try:
                await self._call_site(effect.pool, lambda site: site.submit(effect))
                self.notify(records.PilotSubmitted(pilot=effect.pilot))
            except RefabError as error:
                log.warning("pilot %s could not be submitted: %s", effect.pilot, error)
                self.notify(records.PilotSubmitted(pilot=effect.pilot, error=printable(str(error))))

    async def _withdraw(self, effect: records.WithdrawPilot) -> None:
        async with self._pool_locks[effect.pool.name]:
            try:
                stderr = await self._call_site(effect.pool, lambda site: site.withdraw(effect))
                self.notify(records.PilotWithdrawn(pilot=effect.pilot, stderr=stderr))
            except RefabError as error:
                if effect.regardless:  # Its provider may no longer be installed.
                    self.notify(records.PilotWithdrawn(pilot=effect.pilot, stderr=printable(str(error))))
                else:
                    self.notify(records.SiteFailed(pool=effect.pool.name, error=printable(str(error))))
            self._withdrawing.remove(effect.pilot)

    async def _poll_repeatedly(self, name: str) -> None:
        """Polls a pool's site for as long as the pool exists.

        A pool without pilots is polled only once, at the start, to find pilots at the site that it has no record of.
        """
        is_first = True
        log_at = time.monotonic() + self._site_settings.pool_log_interval
        while pool := self.core.pools.get(name):
            if is_first or pool.site_error or self.core.pilots_of(name):
                await self._poll(pool)
            if time.monotonic() >= log_at:
                log_at = time.monotonic() + self._site_settings.pool_log_interval
                log.info("%s", self.core.view(pool), extra={"pool": name})
            is_first = False
            max_interval = 1 if pool.spec.provider == "local" else 3600
            await asyncio.sleep(min(self._site_settings.pool_poll_interval, max_interval))
        self._polled_pools.remove(name)

    async def _poll(self, pool: records.PoolRecord) -> None:
        name = pool.spec.name
        async with self._pool_locks[name]:
            nodes = {pilot.name: pilot.nodes for pilot in self.core.pilots_of(name)}
            try:
                listing = await self._call_site(pool.spec, partial(SiteClient.list, prefix=pool.prefix, nodes=nodes))
                exits = await self._call_site(pool.spec, lambda site: {one: len(site.exits(one)) for one in nodes})
                self.notify(records.SiteListed(pool=name, pilots=listing, exits=exits))
            except RefabError as error:
                self.notify(records.SiteFailed(pool=name, error=printable(str(error))))


async def serve(stop: asyncio.Event) -> None:
    core_settings = from_environment(records.ProvisionerSettings)
    runtime = from_environment(RuntimeSettings)
    site_settings = from_environment(SiteSettings)
    await serve_terms(lambda: Provisioner(ProvisionerCore(core_settings), runtime, site_settings), stop)
