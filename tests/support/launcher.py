"""Runs a real launcher process without a worker."""

import json
import socket
import subprocess
import sys

import psutil

from refab_common.system.sockets import remove_socket_folder, socket_folder
from refab_worker.domain.notices import LauncherReported
from refab_worker.execution.journal import Journal
from refab_worker.execution.launcher_connection import LAUNCHER_CODE
from support.waiting import wait_until


def has_ended(orphan):
    """Init may reap it at any moment, or never."""
    try:
        return not orphan.is_running() or orphan.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return True


class LauncherHarness:
    """A launcher process, to which the test sends orders. `until` reads the launcher's journal into the lists here."""

    def __init__(self, folder, queue_timeout="600", grace="5", place=()):
        self.folder, self.address = folder, str(socket_folder(folder) / "runner")
        self.journal = Journal(folder / "journal", "n1")
        self.started, self.exited, self.returned = [], [], []
        self.samples, self.suspended, self.exits = [], [], {}
        self.link, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", LAUNCHER_CODE, grace, queue_timeout, "256", *place], stdin=theirs
            )

    def order(self, *order):
        self.link.sendall(json.dumps(order).encode() + b"\n")

    def serve(self, *cgroups, **variables):
        self.order("serve", str(self.folder / "journal"), self.address, str(self.folder), variables, cgroups, [])

    def run(self, script, *tickets, **more):
        program = {"command": ["sh", "-c", script], "folder": str(self.folder), "environment": None, "time_limit": None}
        program |= {"unix_user": "root", "allow_root": True}
        self.order("run", program | more, [[ticket, str(ticket), 1] for ticket in tickets])

    def until(self, condition):
        def read():
            news = self.journal.read()
            self.started += [entry[0] for entry in news.started]
            self.exited += [(entry[0], entry[2]) for entry in news.exited]
            self.returned += news.returned
            self.samples += news.samples
            self.suspended += news.suspended
            self.exits |= {exit.ticket: exit for exit in LauncherReported(shift="", exited=news.exited).exited}
            return condition()

        wait_until(read, "the journal")

    def close(self):
        self.process.terminate()
        self.process.wait()
        self.link.close()
        self.journal.close()
        remove_socket_folder(self.folder)
