"""Keeps a cluster busy with seeded submissions, each sent again under its key until it is answered."""

import itertools
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from chaos import job
from chaos.cluster import IMAGES
from refab import ImageConfig, Workflow
from refab_common.errors import BadInput, Refused

BACKLOG = 16
PAUSE = 0.3
GRAPH = {"first": (), "left": ("first",), "right": ("first",), "last": ("left", "right")}
FUNCTIONS = sorted({function for functions in IMAGES.values() for function in functions})


class Load:
    def __init__(self, cluster, chance):
        self._lab, self._chance, self._work = cluster, chance, cluster.folder / "work"
        self.plans = {}
        """By name: what was asked for, and in `ids` every answer that a submit got."""
        self.workflows = []
        self._repeats, self._over = [], threading.Event()
        self.witness = self._work / "witness"
        self.witness.touch()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(1)
        self._feeding = self._pool.submit(self._feed)
        return self

    def __exit__(self, kind, *error):
        self._over.set()
        self._pool.shutdown(wait=kind is None)
        if kind is None:
            self._feeding.result()
            for repeat in self._repeats:  # Whatever has happened since, the key still names the same job.
                repeat()

    def _feed(self):
        kinds = [self._array, self._long, self._function, self._failing, self._once, self._function, self._loud]
        kinds += [self._built, self._updated, self._booked]
        self._submit("lodger", seconds=2, function="alpha")
        for number in itertools.count():
            if number % 20 == 0:
                self._workflow(f"flow{number}")
            kind = kinds[number] if number < len(kinds) else self._chance.choice(kinds)
            kind(f"{kind.__name__.strip('_')}{number}")
            if number == len(kinds) - 1:
                self._reprogram_a_busy_region()
            while not self._over.wait(PAUSE * (number >= len(kinds))) and self._backlog() > BACKLOG:
                self._lab.pause(0.1)
            if self._over.is_set() and number >= len(kinds):
                return

    def _reprogram_a_busy_region(self):
        """As an operator may. Demand alone would seldom have to drain one."""
        started = re.compile(r'"name": "lodger", "node": "(\w+)"')
        node = self._lab.wait(lambda: started.search(self.witness.read_text()), "the first job to start")[1]
        with suppress(Refused):
            self._lab.retry_until_answered(
                partial(self._lab.client.change_regions, f"{node}/fpga0/0", "program", "right"), "a load"
            )

    def _backlog(self):
        return sum(plan["jobs"] for plan in self.plans.values()) - self.witness.read_text().count('"code": 0')

    def _array(self, name):
        self._submit(name, jobs=self._chance.choice([4, 8]), seconds=0.02)

    def _long(self, name):
        self._submit(name, seconds=self._chance.uniform(1, 3))

    def _function(self, name):
        function, seconds = self._chance.choice(FUNCTIONS), self._chance.uniform(0.1, 0.7)
        self._submit(name, jobs=2, seconds=seconds, function=function)

    def _built(self, name):
        """Two jobs need an image that has only sources. Its build is planned like a job, and so must run just once."""
        (sources := self._work / name).mkdir()
        (sources / "design").write_text(name)
        command = self._plan(f"{name}-image", seconds=self._chance.uniform(0.1, 1))["command"]
        build = {
            "command": [*command, str(self._work)],
            "sources": ["design"],
            "folder": sources,
            "output": "image.bin",
        }
        image = ImageConfig(name=name, type="emu", functions={name: 2}, build=build | {"memory": "128M"})
        self._lab.retry_until_answered(partial(self._lab.client.add_image, image), "an image")
        self._submit(name, jobs=2, function=name)

    def _updated(self, name):
        """These jobs fit on no node, so they end only if their update is not lost."""
        self._submit(name, jobs=2, cpus=100, is_sent_again=False)
        with suppress(Refused):  # An update whose answer was lost may already have let them start.
            update = partial(self._lab.client.update, self.plans[name]["ids"][0], cpus=1)
            self._lab.retry_until_answered(update, "an update")

    def _booked(self, name):
        """Books a card while other jobs use it. The reservation is released soon after its job has ended."""
        options = {"start": "+1s", "duration": "1h", "device_type": "emu", "image": "last", "release_after": "2s"}
        with suppress(Refused):  # No card is free, or an earlier try of this request has been accepted.
            self._lab.retry_until_answered(partial(self._lab.client.add_reservation, name, **options), "a reservation")
        try:
            self._submit(name, function="delta", reservation=name, is_sent_again=False)
        except (Refused, BadInput):  # There is no such reservation, or a fault has lasted until its release.
            del self.plans[name]

    def _failing(self, name):
        self._submit(name, jobs=2, failures=self._chance.choice([1, 1, 2]), retries=1)

    def _once(self, name):
        self._submit(name, jobs=2, seconds=self._chance.uniform(0.1, 1), rerun=False)

    def _loud(self, name):
        self._submit(name, lines=self._chance.choice([2000, 40_000]))

    def _plan(self, name, jobs=1, seconds=0.1, failures=0, lines=3, parents=(), **options):
        rules = {"retries": options.get("retries", 0), "rerun": options.get("rerun", True), "parents": parents}
        self.plans[name] = rules | {"jobs": jobs, "lines": lines, "ids": []}
        command = [sys.executable, "-IS", job.__file__, name, f"{seconds:.2f}", str(failures), str(lines)]
        array = {"array": f"1-{jobs}"} if jobs > 1 else {}
        return options | array | {"command": command, "folder": self._work, "export": "none"}

    def _submit(self, name, is_sent_again=True, **what):
        """A job whose copy could never end is not sent again, or a run with `--break submit-keys` would hang."""
        send = partial(self._lab.client.submit, **self._plan(name, **what), name=name, key=name)

        def submit():
            self.plans[name]["ids"].append(
                self._lab.retry_until_answered(send, f"an answer to the submit of {name}").id
            )

        submit()
        if is_sent_again:
            self._repeats.append(submit)

    def _workflow(self, name):
        workflow, client = Workflow(name), self._lab.client
        for node, parents in GRAPH.items():
            function = {"function": self._chance.choice(FUNCTIONS)} if node == "left" else {}
            plan = self._plan(f"{name}-{node}", parents=[f"{name}-{parent}" for parent in parents], **function)
            workflow.add(node, parents=parents, **plan)
        id = self._lab.retry_until_answered(client.reserve_id, "an id")
        send = partial(client.submit_described, workflow.describe(), None, id=id, export="none")
        self.workflows.append(self._lab.retry_until_answered(send, f"an answer to the submit of {name}").id)
