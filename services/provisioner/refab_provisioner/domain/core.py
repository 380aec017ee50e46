"""The provisioner's decisions: which pilots each pool submits, drains and cancels.

A *site* is a batch system such as Slurm, and a *pilot* is a job there that starts Refab's workers. A pilot is recorded
before it is submitted, is known at its site by its name, and is forgotten only once the site has confirmed its end.
Neither a crash nor a silent site can therefore leak a pilot, or take a pool beyond its cap.

A *static* pool keeps a fixed number of workers (`spec.workers`), and a *dynamic* one follows the waiting jobs. Its
*cap* is the most workers that it may have. A *demand* is the waiting jobs of one shape, and a pool *declines* a demand
that its workers turn out not to run. To *withdraw* a pilot is to cancel it and remove its files. A worker's
`incarnation` is its id, which is known once it has joined. A shape's `longest` is the wall time that one job needs.
"""

from refab_common.contracts import events, pools
from refab_common.contracts.base import Reason
from refab_common.contracts.pools import MOST_POOLS, Admission, PoolView, margin
from refab_common.contracts.resources import Image
from refab_common.contracts.restoring import Restoration
from refab_common.core import Core, Records, Restored, handles
from refab_common.errors import NotFound, Refused
from refab_common.units import format_duration, plural
from refab_provisioner.domain import records, sizing
from refab_provisioner.domain.records import Demand, Pilot, PilotWorker, PoolRecord, ProvisionerSettings
from refab_provisioner.domain.views import pool_view

LONGEST_BACKOFF = 1800.0
EARLY_DEATH_SECONDS = 60.0
"""A worker that dies within this time of joining has died early, which counts against its pool."""
UNCOUNTED_OUTCOMES = ("interrupted", "lost", "stopped", "checkpointed")
"""An attempt with one of these outcomes counts as neither a success nor a failure in its pool's figures."""
MANY_DEMANDS = 1000
"""Sizing a pool looks at every demand. With more than this many, a pool that needed no change is not sized again until
a second has passed for each `MANY_DEMANDS` of them."""


class ProvisionerCore(Core):
    """The provisioner's core. It owns the pools and their pilots, and sizes each pool to the waiting jobs.

    It stores the pools, the pilots, the demand that the scheduler has announced, and a copy of the image catalogue.
    Only this class changes them. It acts on a site through the effects `SubmitPilot` and `WithdrawPilot`, and learns of
    the site through the notices in `records`.
    """

    name = "provisioner"

    def __init__(self, settings: ProvisionerSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self.pools = Records(self, "pools", PoolRecord)
        self.pilots = Records(self, "pilots", Pilot)
        self._demands = Records(self, "demands", Demand)
        self.images = Records(self, "images", Image)

    def reindex(self) -> None:
        self._deadlines: list[float] = []
        """The times at which the latest step asked to decide again."""
        self._sizing_paused_until: dict[str, float] = {}
        """By pool. See `MANY_DEMANDS`."""

    def resume_from_backup(self, restoration: Restoration) -> None:
        """Skips the pilot numbers that may have been used since the backup, so that no name is used twice.

        Such pilots may still be at their sites. They are cancelled when a listing shows them.
        """
        super().resume_from_backup(restoration)
        for shape in list(self._demands):
            self._demands.drop(shape)
        for pool in self.pools.values():
            self._save(pool).pilots_made += int((restoration.seconds + 1) / max(self.settings.pilot_interval, 0.01))

    def next_deadline(self) -> float | None:
        return min(self._deadlines, default=None)

    def pilots_of(self, pool: str) -> list[Pilot]:
        return [pilot for pilot in self.pilots.values() if pilot.pool == pool]

    def pilot_on(self, node: str) -> Pilot | None:
        """The pilot that started this node, if any. A pilot's nodes are named `PILOT.NUMBER`."""
        pilot = self.pilots.get(node.rpartition(".")[0])
        return pilot if pilot and node in pilot.workers else None

    def _save_with_pool(self, pilot: Pilot) -> PoolRecord:
        """Marks the pilot and its pool as changed, and returns the pool."""
        self.pilots.put(pilot.name, pilot)
        return self._save(self.pools[pilot.pool])

    def _save(self, pool: PoolRecord) -> PoolRecord:
        """Marks the pool as changed, so that it is stored as it is at the end of the step."""
        return self.pools.put(pool.spec.name, pool)

    def _set_state(self, pilot: Pilot, state: records.PilotState) -> None:
        if pilot.state != state:
            pilot.state, pilot.since = state, self.now
            if state == "running" and pilot.started_at is None:
                pilot.started_at = self.now
            self.pilots.put(pilot.name, pilot)

    def _withdraw(self, pilot: Pilot, fault: str | None = None) -> None:
        """Cancels the pilot. `fault` says what went wrong, and counts only if none of its workers has joined."""
        if not pilot.has_joined:
            pilot.fault = pilot.fault or fault
        pool = self.pools[pilot.pool]
        self.pilots.put(pilot.name, pilot)
        self._set_state(pilot, "ending")
        regardless = pilot.gone or pool.removal == "remove-now"
        self.out.effects.append(records.WithdrawPilot(pool.spec, pilot.name, regardless))

    def _withdraw_all(self, pool: str) -> None:
        for pilot in self.pilots_of(pool):
            self._withdraw(pilot)

    # Deciding

    def decide(self) -> None:
        self._deadlines = []
        for pool in list(self.pools.values()):
            pilots = self.pilots_of(pool.spec.name)
            if pool.ends_at is not None and not pool.ended:
                # Its workers begin to leave shortly before the end, and must not be replaced then.
                stop_submitting_at = pool.ends_at - 4 * margin(pool.spec.walltime)
                if self.now >= stop_submitting_at:
                    self._save(pool).ended = True
                else:
                    self._deadlines.append(stop_submitting_at)
            if pool.removal or pool.ended:
                self._wind_down(pool, pilots)
            else:
                self._resize(pool, pilots)
            view = self.view(pool)
            state = "removed" if pool.removal and not pilots else view.state
            if state != pool.announced:
                self._save(pool).announced = state
                self.emit(pools.PoolChanged(pool=view.name, state=state, reason=view.reason))
            if state == "removed":
                self.pools.drop(view.name)
                self._sizing_paused_until.pop(view.name, None)

    def _wind_down(self, pool: PoolRecord, pilots: list[Pilot]) -> None:
        """Cancels the pilots that have no worker. Drains the others' workers once the pool is removed or over."""
        for pilot in pilots:
            if not pilot.workers and pilot.state != "ending":
                self._withdraw(pilot)
            if not pool.removal and pool.ends_at and pool.ends_at > self.now:
                self._deadlines.append(pool.ends_at)
                continue
            for node, worker in pilot.workers.items():
                if worker.incarnation and not worker.draining:
                    worker.draining = True
                    self.pilots.put(pilot.name, pilot)
                    self.emit(pools.WorkerDrainRequested(node=node, worker=worker.incarnation))

    def _resize(self, pool: PoolRecord, pilots: list[Pilot]) -> None:
        """Cancels the pilots that are not needed, and submits at most one more."""
        spec = pool.spec
        room = pool.spec.cap - sum(pilot.counted_workers for pilot in pilots)
        if spec.workers:
            resize = sizing.Resize(room, spec.walltime if pool.ends_at is None else pool.ends_at - self.now, [])
        else:
            resize = self._size_by_demand(pool, pilots, room)
        # Only a pilot from which no worker has joined is cancelled, and none can join after that. Other pilots end when
        # their workers are idle.
        for pilot in resize.unneeded:
            if not pilot.workers:
                self._withdraw(pilot)
        nodes = min(resize.workers, room, spec.nodes_per_request)
        if nodes <= 0 or pool.site_error or pool.failures >= self.settings.pilot_tries:
            return
        # After a failure, one pilot at a time finds out whether the cause is gone.
        if any(pilot.state == "submitting" or (pool.failures and not pilot.has_joined) for pilot in pilots):
            return
        if self.now < pool.next_at:
            self._deadlines.append(pool.next_at)
            return
        self._save(pool).pilots_made += 1
        name = f"{pool.prefix}{pool.pilots_made}"
        pool.next_at = self.now + self.settings.pilot_interval
        self.pilots.put(name, Pilot(name, spec.name, nodes, resize.walltime, pool.failures, self.now))
        self.emit(pools.PilotRequested(pool=spec.name, pilot=name, workers=nodes, walltime=resize.walltime))
        self.out.effects.append(records.SubmitPilot(spec, name, nodes, resize.walltime))

    def _size_by_demand(self, pool: PoolRecord, pilots: list[Pilot], room: int) -> sizing.Resize:
        no_change = sizing.Resize(0, 0, [])
        if room <= 0 and not any(pilot.expected_workers for pilot in pilots):
            return no_change  # It can neither grow nor cancel a pilot.
        name = pool.spec.name
        has_many_demands = len(self._demands) > MANY_DEMANDS
        if has_many_demands and self.now < self._sizing_paused_until.get(name, self.now):
            self._deadlines.append(self._sizing_paused_until[name])
            return no_change
        demands = (demand for shape, demand in self._demands.items() if shape not in pool.declined)
        start_timeout = self.settings.pilot_start_patience
        resize = sizing.plan_resize(pool.spec, demands, pilots, self.images.values(), self.now, start_timeout)
        if has_many_demands:
            is_growing = min(resize.workers, room) > 0 and not (pool.site_error or pool.failures)
            pause = self.settings.pilot_interval if is_growing else len(self._demands) / MANY_DEMANDS
            self._sizing_paused_until[name] = self.now + pause
        return resize

    def view(self, pool: PoolRecord) -> PoolView:
        return pool_view(pool, self.pilots_of(pool.spec.name), self.settings.pilot_tries)

    # From users and workers

    @handles
    def add_pool(self, command: pools.AddPool) -> PoolView:
        name = command.pool.name
        if (known := self.pools.get(name)) and known.key != command.key:
            raise Refused(f"there is a pool {name} already; `refab pools remove {name}` frees the name")
        if not known and len(self.pools) >= MOST_POOLS:
            raise Refused(f"a cluster can have {MOST_POOLS} pools; remove one")
        return self.view(known or self._save(PoolRecord(command.pool, command.key)))

    @handles
    def change_pool(self, command: pools.ChangePool) -> PoolView:
        if not (pool := self.pools.get(command.name)):
            raise NotFound(f"there is no pool {command.name!r}; `refab pools list` shows those that there are")
        if command.action == "resume":
            if pool.removal or pool.ended:
                raise Refused(f"pool {command.name} is over; remove it, and add it again")
            pool.failures = pool.early_deaths = 0
            pool.failure = None
            pool.next_at = 0
            pool.declined = []
        elif pool.removal != "remove-now":
            pool.removal = command.action
            if command.action == "remove-now":
                self._withdraw_all(command.name)
        return self.view(self._save(pool))

    @handles
    def admit_worker(self, command: pools.AdmitWorker) -> Admission:
        """Gives a joining worker its node's name. A repeated request with the same key gets the same name."""
        if not (pilot := self.pilots.get(command.pilot)) or pilot.state == "ending":
            raise Refused(f"pilot {command.pilot} is no longer wanted")
        node = next((node for node, worker in pilot.workers.items() if worker.key == command.key), None)
        if node is None and len(pilot.workers) >= pilot.nodes:
            raise Refused(f"the token of pilot {pilot.name} is spent: {plural(pilot.nodes, 'worker')} joined with it")
        pool = self._save_with_pool(pilot)
        if node is None:
            node = f"{pilot.name}.{len(pilot.workers)}"
            pilot.workers[node] = PilotWorker(command.key)
            self._set_state(pilot, "running")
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
                self._save(pool).declined.remove(event.shape)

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
        pool = self._save_with_pool(pilot)
        worker = pilot.workers[node.name]
        if not worker.incarnation:
            worker.since = self.now
            pool.failures = 0
            pool.failure = None
            pool.next_at = min(pool.next_at, self.now + self.settings.pilot_interval)
            if pool.spec.workers and pool.ends_at is None:
                pool.ends_at = (self.now if pilot.started_at is None else pilot.started_at) + pool.spec.walltime
        leaves_unused = worker.state in ("joining", "ready") and node.state == "leaving" and not worker.has_run
        worker.has_left |= node.state == "leaving"
        worker.incarnation = node.worker
        worker.state = node.state
        worker.ends_at = node.ends_at
        if leaves_unused and (idle := pool.spec.idle_seconds):
            self._decline_what_waited(pool, pilot, worker, idle)

    def _decline_what_waited(self, pool: PoolRecord, pilot: Pilot, worker: PilotWorker, idle: float) -> None:
        """Stops growing the pool for the jobs that waited during the whole life of a worker that ran nothing.

        Whatever kept those jobs off this worker would keep them off the next one too.
        """
        sat_idle = self.now - worker.since >= max(min(idle, worker.time_left_at_join), pools.FIRST_JOB_SECONDS) / 2
        workers = (one for each in self.pilots_of(pilot.pool) for one in each.workers.values() if one.incarnation)
        # The best worker counts, since one node may just have started slowly.
        most_time_left = max(one.time_left_at_join for one in workers)
        for shape, demand in self._demands.items():
            needs = demand.needs
            lacked_workers = demand.code not in sizing.NOT_FOR_LACK_OF_WORKERS
            grew_for_it = lacked_workers and sizing.jobs_per_worker(pool.spec, needs, self.images.values())
            if not grew_for_it or demand.since > worker.since:
                continue
            enough_walltime = sizing.walltime_for(pool.spec, self.settings.pilot_start_patience + needs.longest)
            lacked_time = needs.longest > most_time_left and pilot.walltime >= enough_walltime
            # A job that had the time did not run for a cause that only the scheduler can see. A gang is excepted,
            # because it may only have been waiting for the other workers.
            if lacked_time or (needs.longest <= worker.time_left_at_join and sat_idle and not needs.gang):
                pool.declined = sorted({*pool.declined, shape})
                pool.short_stay = most_time_left if lacked_time else None

    @handles
    def job_started(self, event: events.JobStarted) -> None:
        if pilot := self.pilot_on(event.node):
            worker = self.pilots.put(pilot.name, pilot).workers[event.node]
            worker.running += 1
            worker.has_run = True

    @handles
    def job_exited(self, event: events.JobExited) -> None:
        if pilot := self.pilot_on(event.node):
            pool = self._save_with_pool(pilot)
            worker = pilot.workers[event.node]
            worker.running = max(0, worker.running - 1)
            worker.has_run = True
            if event.outcome == "exited" and event.exit_code == 0:
                pool.succeeded += 1
                pool.early_deaths = 0
            elif event.outcome not in UNCOUNTED_OUTCOMES:
                pool.failed += 1

    # From sites

    @handles
    def restored(self, notice: Restored) -> None:
        """A submission that a crash interrupted may or may not have reached the site. The next listing tells."""
        for pilot in self.pilots.values():
            if pilot.state == "submitting":
                self._set_state(pilot, "unknown")

    @handles
    def pilot_submitted(self, notice: records.PilotSubmitted) -> None:
        if not (pilot := self.pilots.get(notice.pilot)) or pilot.state not in ("submitting", "unknown"):
            return
        if notice.error is None:
            self._set_state(pilot, "queued")
        else:  # The site may have queued it despite the error, so it is cancelled.
            self._fail(pilot, f"could not be submitted: {notice.error}")
            self._withdraw(pilot)

    @handles
    def site_failed(self, notice: records.SiteFailed) -> None:
        if (pool := self.pools.get(notice.pool)) and pool.site_error != notice.error:
            self._save(pool).site_error = notice.error
        # A listing normally repeats a cancel that was lost, as in a crash. With the site down none comes, so repeat it
        # here.
        if pool and pool.removal == "remove-now":
            self._withdraw_all(notice.pool)

    @handles
    def site_listed(self, notice: records.SiteListed) -> None:
        if not (pool := self.pools.get(notice.pool)):
            return
        if pool.site_error:
            self._save(pool).site_error = None
        # A pilot with this pool's prefix and no record was given up earlier, or made after the backup that was
        # restored.
        for name, (state, _) in notice.pilots.items():
            if name not in self.pilots and name.startswith(pool.prefix) and state != "ended":
                self.out.effects.append(records.WithdrawPilot(pool.spec, name, regardless=False))
                self._save(pool)
        for pilot in self.pilots_of(notice.pool):
            if (exits := notice.exits.get(pilot.name, 0)) > pilot.exits:
                self.pilots.put(pilot.name, pilot).exits = exits
            self._apply_listing(pilot, *notice.pilots.get(pilot.name, (None, "")))

    def _apply_listing(self, pilot: Pilot, state: records.SiteState | None, detail: str) -> None:
        """Updates a pilot from the site's listing. `state` is None if the listing leaves the pilot out."""
        settings = self.settings
        if state == "ended":
            pilot.gone = True
            ended = "ended before a worker had joined" + (f" ({detail})" if detail else "")
            self._withdraw(pilot, None if pilot.state == "ending" else ended)
        elif pilot.state == "ending" or (state == "queued" and pilot.has_joined and not pilot.live_workers):
            self._withdraw(pilot)  # One that the site has evicted and queued again could not join a second time.
        elif state:
            self._set_state(pilot, "running" if pilot.workers else state)
            is_overdue = self.now - pilot.since >= settings.pilot_start_patience
            # A worker that is only silent may come back, with its jobs.
            has_silent_worker = any(worker.state == "unreachable" for worker in pilot.workers.values())
            if pilot.state == "running" and is_overdue and not (pilot.live_workers or has_silent_worker):
                self._withdraw(pilot, f"ran for {format_duration(settings.pilot_start_patience)}, and no worker joined")
        elif pilot.state != "submitting" and not pilot.live_workers:  # A live worker proves that it still exists.
            self._set_state(pilot, "unknown")
            if self.now - pilot.since >= settings.pilot_missing_patience:
                self._withdraw(pilot, "vanished from the site's queue")

    @handles
    def pilot_withdrawn(self, notice: records.PilotWithdrawn) -> None:
        if pilot := self.pilots.get(notice.pilot):
            if pilot.has_joined:
                self._count_early_death(pilot, notice.stderr)
            elif pilot.fault:
                self._fail(pilot, f"{pilot.fault}\n{notice.stderr}".strip())
            self.pilots.drop(pilot.name)
            self.emit(pools.PilotEnded(pool=pilot.pool, pilot=pilot.name, nodes=tuple(pilot.workers)))

    def _count_early_death(self, pilot: Pilot, stderr: str) -> None:
        """Counts a pilot whose workers died soon after joining.

        A worker that joins clears its pool's `failures`, so such pilots need a count of their own.
        """
        pool = self._save_with_pool(pilot)
        joined = [worker for worker in pilot.workers.values() if worker.incarnation]
        if pool.removal or any(one.has_left or pilot.since - one.since > EARLY_DEATH_SECONDS for one in joined):
            pool.early_deaths = 0
        elif pilot.number > pool.made_at_death:
            pool.early_deaths += 1
            pool.made_at_death = pool.pilots_made
            if pool.early_deaths > 1:  # One can be bad luck.
                pilot.round = pool.failures = pool.early_deaths - 2
                self._fail(pilot, f"died soon after its worker had joined\n{stderr}".strip())

    def _fail(self, pilot: Pilot, problem: str) -> None:
        """Records a failed pilot, and delays the pool's next one.

        A pilot's `round` is the pool's number of failures when it was made, so that pilots made together count once.
        """
        pool = self._save_with_pool(pilot)
        pool.failure = Reason(code="pilot-failed", message=f"pilot {pilot.name} {problem}")
        if pilot.round >= pool.failures:
            pool.next_at = self.now + min(LONGEST_BACKOFF, self.settings.pilot_backoff * 3 ** min(pool.failures, 20))
            pool.failures += 1
