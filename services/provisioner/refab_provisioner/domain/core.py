"""Which pilots each pool submits, drains and cancels.

A pilot is recorded before it is submitted, known at its site by its name, and forgotten only once the site has
confirmed its end. So no crash or silent site can leak one, or take a pool beyond its cap.
"""

from refab_common.contracts import events, pools
from refab_common.contracts.base import Reason
from refab_common.contracts.pools import MOST_POOLS, Admission, PoolJobs, PoolView, PoolWorkers, margin
from refab_common.contracts.resources import Image
from refab_common.contracts.restoring import Restoration
from refab_common.core import Core, Records, Restored, handles
from refab_common.errors import NotFound, Refused
from refab_common.units import format_duration, plural
from refab_provisioner.domain import records, sizing
from refab_provisioner.domain.records import Demand, Pilot, PoolRecord, ProvisionerSettings, Worker

LONGEST_BACKOFF = 1800.0
STEADY_SECONDS = 60.0
NOT_A_RESULT = ("interrupted", "lost", "stopped", "checkpointed")


class ProvisionerCore(Core):
    name = "provisioner"

    def __init__(self, settings: ProvisionerSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self.pools = Records(self, "pools", PoolRecord)
        self.pilots = Records(self, "pilots", Pilot)
        self._demands = Records(self, "demands", Demand)
        self.images = Records(self, "images", Image)

    def reindex(self) -> None:
        self._deadline: float | None = None

    def take_up_backup(self, restoration: Restoration) -> None:
        """Later pilots may be at their sites, whose listings get them cancelled. Their names are not used again."""
        super().take_up_backup(restoration)
        for shape in list(self._demands):
            self._demands.drop(shape)
        for pool in self.pools.values():
            self._saved(pool).pilots_made += int((restoration.seconds + 1) / max(self.settings.pilot_interval, 0.01))

    def next_deadline(self) -> float | None:
        return self._deadline

    def pilots_of(self, pool: str) -> list[Pilot]:
        return [pilot for pilot in self.pilots.values() if pilot.pool == pool]

    def pilot_on(self, node: str) -> Pilot | None:
        pilot = self.pilots.get(node.rpartition(".")[0])
        return pilot if pilot and node in pilot.workers else None

    def _pool_of(self, pilot: Pilot) -> PoolRecord:
        """For changing both."""
        self.pilots.put(pilot.name, pilot)
        return self._saved(self.pools[pilot.pool])

    def _saved(self, pool: PoolRecord) -> PoolRecord:
        return self.pools.put(pool.spec.name, pool)

    def _move(self, pilot: Pilot, state: records.PilotState) -> None:
        if pilot.state != state:
            pilot.state, pilot.since = state, self.now
            if state == "running" and pilot.started_at is None:
                pilot.started_at = self.now
            self.pilots.put(pilot.name, pilot)

    def _withdraw(self, pilot: Pilot, fault: str | None = None) -> None:
        pilot.fault, pool = pilot.fault or fault, self.pools[pilot.pool]
        self.pilots.put(pilot.name, pilot)
        self._move(pilot, "ending")
        self.out.effects.append(records.Withdraw(pool.spec, pilot.name, pilot.gone or pool.removal == "remove-now"))

    # Deciding

    def decide(self) -> None:
        self._deadline = None
        for pool in list(self.pools.values()):
            pilots = self.pilots_of(pool.spec.name)
            if pool.ends_at is not None and not pool.ended:
                # Its workers begin to leave before the end, and are not to be replaced.
                if self.now >= (closing := pool.ends_at - 4 * margin(pool.spec.walltime)):
                    self._saved(pool).ended = True
                else:
                    self._wake_at(closing)
            if pool.removal or pool.ended:
                self._wind_down(pool, pilots)
            else:
                self._size(pool, pilots)
            view = self.view(pool)
            if (state := "removed" if pool.removal and not pilots else view.state) != pool.announced:
                self._saved(pool).announced = state
                self.emit(pools.PoolChanged(pool=view.name, state=state, reason=view.reason))
            if state == "removed":
                self.pools.drop(view.name)

    def _wake_at(self, at: float) -> None:
        self._deadline = at if self._deadline is None else min(at, self._deadline)

    def _wind_down(self, pool: PoolRecord, pilots: list[Pilot]) -> None:
        for pilot in pilots:
            if not pilot.workers and pilot.state != "ending":
                self._withdraw(pilot)
            if not pool.removal and (pool.ends_at or 0) > self.now:
                self._wake_at(pool.ends_at or 0)
                continue
            for node, worker in pilot.workers.items():
                if worker.incarnation and not worker.draining:
                    worker.draining = True
                    self.pilots.put(pilot.name, pilot)
                    self.emit(pools.WorkerDrainRequested(node=node, worker=worker.incarnation))

    def _size(self, pool: PoolRecord, pilots: list[Pilot]) -> None:
        spec, room = pool.spec, pool.spec.cap - sum(pilot.places for pilot in pilots)
        if spec.workers:
            wish = sizing.Wish(room, spec.walltime if pool.ends_at is None else pool.ends_at - self.now, [])
        else:
            demands = (demand for shape, demand in self._demands.items() if shape not in pool.declined)
            start = self.settings.pilot_start_patience
            wish = sizing.wish(spec, demands, pilots, self.images.values(), self.now, start)
        # Only one that no worker has joined from is cancelled, and from now on none can. Others leave when idle.
        for pilot in wish.spare:
            if not pilot.workers:
                self._withdraw(pilot)
        nodes = min(wish.workers, room, spec.nodes_per_request)
        if nodes <= 0 or pool.site_error or pool.failures >= self.settings.pilot_tries:
            return
        # After a failure, one pilot at a time finds out whether the cause is gone.
        if any(pilot.state == "submitting" or (pool.failures and not pilot.has_joined) for pilot in pilots):
            return
        if self.now < pool.next_at:
            self._wake_at(pool.next_at)
            return
        self._saved(pool).pilots_made += 1
        name, pool.next_at = f"{pool.prefix}{pool.pilots_made}", self.now + self.settings.pilot_interval
        self.pilots.put(name, Pilot(name, spec.name, nodes, wish.walltime, pool.failures, self.now))
        self.emit(pools.PilotRequested(pool=spec.name, pilot=name, workers=nodes, walltime=wish.walltime))
        self.out.effects.append(records.Submit(spec, name, nodes, wish.walltime))

    def view(self, pool: PoolRecord) -> PoolView:
        pilots = self.pilots_of(pool.spec.name)
        doubtful = [pilot for pilot in pilots if pilot.state == "unknown" or pool.site_error]
        workers = PoolWorkers(
            asked=sum(pilot.places for pilot in pilots),
            queued=sum(pilot.coming for pilot in pilots) - sum(pilot.coming for pilot in doubtful),
            active=sum(pilot.alive for pilot in pilots),
            unknown=sum(pilot.places - pilot.alive for pilot in doubtful),
        )
        running = sum(worker.running for pilot in pilots for worker in pilot.workers.values())
        state = "stopped" if pool.failures >= self.settings.pilot_tries else "backing-off" if pool.failures else "ready"
        return PoolView.model_validate(
            {
                "name": pool.spec.name,
                "state": "removing" if pool.removal else "ended" if pool.ended else state,
                "reason": _trouble(pool),
                "workers": workers,
                "jobs": PoolJobs(running=running, succeeded=pool.succeeded, failed=pool.failed),
                "ends_at": pool.ends_at,
                "spec": pool.spec,
            }
        )

    # From users and workers

    @handles
    def add_pool(self, command: pools.AddPool) -> PoolView:
        name = command.pool.name
        if (known := self.pools.get(name)) and known.key != command.key:
            raise Refused(f"there is a pool {name} already; `refab pools remove {name}` frees the name")
        if not known and len(self.pools) >= MOST_POOLS:
            raise Refused(f"a cluster can have {MOST_POOLS} pools; remove one")
        return self.view(known or self._saved(PoolRecord(command.pool, command.key)))

    @handles
    def change_pool(self, command: pools.ChangePool) -> PoolView:
        if not (pool := self.pools.get(command.name)):
            raise NotFound(f"there is no pool {command.name!r}; `refab pools list` shows those that there are")
        if command.action == "resume":
            if pool.removal or pool.ended:
                raise Refused(f"pool {command.name} is over; remove it, and add it again")
            pool.failures, pool.failure, pool.next_at, pool.declined = 0, None, 0, []
            pool.early_deaths = 0
        elif pool.removal != "remove-now":
            pool.removal = command.action
            for pilot in self.pilots_of(command.name) if command.action == "remove-now" else ():
                self._withdraw(pilot)
        return self.view(self._saved(pool))

    @handles
    def admit_worker(self, command: pools.AdmitWorker) -> Admission:
        if not (pilot := self.pilots.get(command.pilot)) or pilot.state == "ending":
            raise Refused(f"pilot {command.pilot} is no longer wanted")
        node = next((node for node, worker in pilot.workers.items() if worker.key == command.key), None)
        if node is None and len(pilot.workers) >= pilot.nodes:
            raise Refused(f"the token of pilot {pilot.name} is spent: {plural(pilot.nodes, 'worker')} joined with it")
        pool = self._pool_of(pilot)
        if node is None:
            node = f"{pilot.name}.{len(pilot.workers)}"
            pilot.workers[node] = Worker(command.key)
            self._move(pilot, "running")
        return Admission(node=node, labels=pool.spec.labels | {pools.POOL_LABEL: pilot.pool}, walltime=pilot.walltime)

    # From the other services

    @handles
    def allocation_failed(self, event: events.AllocationFailed) -> None:
        self._note_demand(event).code = event.reason.code

    @handles
    def demand_changed(self, event: events.DemandChanged) -> None:
        if event.waiting:
            self._note_demand(event)
            return
        self._demands.drop(event.shape)
        for pool in self.pools.values():
            if event.shape in pool.declined:
                self._saved(pool).declined.remove(event.shape)

    def _note_demand(self, event: events.AllocationFailed | events.DemandChanged) -> Demand:
        demand = self._demands.get(event.shape) or Demand(event.needs, 0, self.now)
        demand.waiting = event.waiting
        return self._demands.put(event.shape, demand)

    @handles
    def image_added(self, event: events.ImageAdded) -> None:
        if not event.image.owner:
            self.images.put(event.image.key, event.image)

    @handles
    def image_removed(self, event: events.ImageRemoved) -> None:
        self.images.drop(event.image)

    @handles
    def node_changed(self, event: events.NodeChanged) -> None:
        node = event.node
        if not (pilot := self.pilot_on(node.name)):
            return
        pool, worker = self._pool_of(pilot), pilot.workers[node.name]
        if not worker.incarnation:
            worker.since, pool.failures, pool.failure = self.now, 0, None
            pool.next_at = min(pool.next_at, self.now + self.settings.pilot_interval)
            if pool.spec.workers and pool.ends_at is None:
                pool.ends_at = (self.now if pilot.started_at is None else pilot.started_at) + pool.spec.walltime
        leaves_unused = worker.state in ("joining", "ready") and node.state == "leaving" and not worker.has_run
        worker.has_left |= node.state == "leaving"
        worker.incarnation, worker.state, worker.ends_at = node.worker, node.state, node.ends_at
        if leaves_unused and (idle := pool.spec.idle_seconds):
            self._decline_what_waited(pool, pilot, worker, idle)

    def _decline_what_waited(self, pool: PoolRecord, pilot: Pilot, worker: Worker, idle: float) -> None:
        """What kept those jobs from this worker would keep them from the next one too."""
        sat_idle = self.now - worker.since >= max(min(idle, worker.stay), pools.FIRST_JOB_SECONDS) / 2
        workers = (one for each in self.pilots_of(pilot.pool) for one in each.workers.values() if one.incarnation)
        best_stay = max(one.stay for one in workers)  # One slow node does not speak for its site.
        for shape, demand in self._demands.items():
            needs, lacked_workers = demand.needs, demand.code not in sizing.NOT_FOR_LACK_OF_WORKERS
            asked = lacked_workers and sizing.slots(pool.spec, needs, self.images.values())
            if not asked or demand.since > worker.since:
                continue
            enough = sizing.walltime_for(pool.spec, self.settings.pilot_start_patience + needs.longest)
            if needs.longest > best_stay and pilot.walltime >= enough:
                pool.declined, pool.short_stay = sorted({*pool.declined, shape}), best_stay
            # Only the scheduler can see the cause. A gang may have been waiting only for the other workers.
            elif needs.longest <= worker.stay and sat_idle and not needs.gang:
                pool.declined, pool.short_stay = sorted({*pool.declined, shape}), None

    @handles
    def job_started(self, event: events.JobStarted) -> None:
        if pilot := self.pilot_on(event.node):
            worker = self.pilots.put(pilot.name, pilot).workers[event.node]
            worker.running, worker.has_run = worker.running + 1, True

    @handles
    def job_exited(self, event: events.JobExited) -> None:
        if pilot := self.pilot_on(event.node):
            pool, worker = self._pool_of(pilot), pilot.workers[event.node]
            worker.running, worker.has_run = max(0, worker.running - 1), True
            if event.outcome == "exited" and event.exit_code == 0:
                pool.succeeded, pool.early_deaths = pool.succeeded + 1, 0
            elif event.outcome not in NOT_A_RESULT:
                pool.failed += 1

    # From sites

    @handles
    def restored(self, notice: Restored) -> None:
        for pilot in self.pilots.values():
            if pilot.state == "submitting":
                self._move(pilot, "unknown")

    @handles
    def pilot_submitted(self, notice: records.PilotSubmitted) -> None:
        if not (pilot := self.pilots.get(notice.pilot)) or pilot.state not in ("submitting", "unknown"):
            return
        if notice.error is None:
            self._move(pilot, "queued")
        else:  # The site may have taken it all the same.
            self._fail(pilot, f"could not be submitted: {notice.error}")
            self._withdraw(pilot)

    @handles
    def site_failed(self, notice: records.SiteFailed) -> None:
        if (pool := self.pools.get(notice.pool)) and pool.site_error != notice.error:
            self._saved(pool).site_error = notice.error
        # No listing may ever come to repeat an order that a crash, or a cancel that was under way, has swallowed.
        for pilot in self.pilots_of(notice.pool) if pool and pool.removal == "remove-now" else ():
            self._withdraw(pilot)

    @handles
    def site_listed(self, notice: records.SiteListed) -> None:
        if not (pool := self.pools.get(notice.pool)):
            return
        if pool.site_error:
            self._saved(pool).site_error = None
        for name, (state, _) in notice.pilots.items():
            if name not in self.pilots and name.startswith(pool.prefix) and state != "ended":
                self.out.effects.append(records.Withdraw(pool.spec, name, regardless=False))
                self._saved(pool)
        for pilot in self.pilots_of(notice.pool):
            if (exits := notice.exits.get(pilot.name, 0)) > pilot.exits:
                self.pilots.put(pilot.name, pilot).exits = exits
            self._follow(pilot, *notice.pilots.get(pilot.name, (None, "")))

    def _follow(self, pilot: Pilot, state: records.SiteState | None, word: str) -> None:
        settings, never_joined = self.settings, not pilot.has_joined
        if state == "ended":
            pilot.gone = True
            ended = f"ended before a worker had joined{f' ({word})' if word else ''}"
            self._withdraw(pilot, ended if never_joined and pilot.state != "ending" else None)
        elif pilot.state == "ending" or (state == "queued" and pilot.has_joined and not pilot.alive):
            self._withdraw(pilot)  # One that the site has evicted and queued again could not join a second time.
        elif state:
            self._move(pilot, "running" if pilot.workers else state)
            if pilot.state == "running" and not pilot.alive and self.now - pilot.since >= settings.pilot_start_patience:
                late = f"ran for {format_duration(settings.pilot_start_patience)}, and no worker joined"
                # A worker that is only silent may come back, with its jobs.
                if not any(worker.state == "unreachable" for worker in pilot.workers.values()):
                    self._withdraw(pilot, late if never_joined else None)
        elif pilot.state != "submitting" and not pilot.alive:  # A worker that answers outweighs any listing.
            self._move(pilot, "unknown")
            if self.now - pilot.since >= settings.pilot_missing_patience:
                self._withdraw(pilot, "vanished from the site's queue" if never_joined else None)

    @handles
    def pilot_withdrawn(self, notice: records.PilotWithdrawn) -> None:
        if pilot := self.pilots.get(notice.pilot):
            if pilot.fault and not pilot.has_joined:
                self._fail(pilot, f"{pilot.fault}\n{notice.stderr}".strip())
            elif pilot.has_joined:
                self._judge_life(pilot, notice.stderr)
            self.pilots.drop(pilot.name)
            self.emit(pools.PilotEnded(pool=pilot.pool, pilot=pilot.name, nodes=tuple(pilot.workers)))

    def _judge_life(self, pilot: Pilot, stderr: str) -> None:
        """A worker that joins clears its pool's failures, so pilots that die right after that have their own count."""
        pool, joined = self._pool_of(pilot), [worker for worker in pilot.workers.values() if worker.incarnation]
        if pool.removal or any(one.has_left or pilot.since - one.since > STEADY_SECONDS for one in joined):
            pool.early_deaths = 0
        elif pilot.number > pool.made_at_death:
            pool.early_deaths, pool.made_at_death = pool.early_deaths + 1, pool.pilots_made
            if pool.early_deaths > 1:  # One can be bad luck.
                pilot.round = pool.failures = pool.early_deaths - 2
                self._fail(pilot, f"died soon after its worker had joined\n{stderr}".strip())

    def _fail(self, pilot: Pilot, problem: str) -> None:
        pool = self._pool_of(pilot)
        pool.failure = Reason(code="pilot-failed", message=f"pilot {pilot.name} {problem}")
        if pilot.round >= pool.failures:
            pool.next_at = self.now + min(LONGEST_BACKOFF, self.settings.pilot_backoff * 3 ** min(pool.failures, 20))
            pool.failures += 1


def _trouble(pool: PoolRecord) -> Reason | None:
    if pool.site_error:
        earlier = f"\nBefore that, {pool.failure.message}" if pool.failure else ""
        return Reason(code="site-away", message=f"the site does not answer: {pool.site_error}{earlier}")
    if pool.declined and not pool.failure:
        message = "a worker sat idle while jobs waited, so the pool no longer grows for those; `refab why` tells why"
        if pool.short_stay is not None:
            message = (
                f"its workers have only {format_duration(pool.short_stay)} left once they have started, so the pool no "
                "longer grows for jobs that need more; lower their --time, or give it more --walltime or less --setup"
            )
        return Reason(code="declined", message=message)
    return pool.failure
