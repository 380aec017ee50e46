"""A real local cluster, driven as users drive it: through the `refab` command and the client."""

import json
import os
import signal
import ssl
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from refab import Client
from support.command_line.in_process import run_in_this_process
from support.selection import require_servers
from support.waiting import wait_until

# These commands only send requests to the gateway and print the replies, so a new process would prove nothing more.
_IN_PROCESS_COMMANDS = {
    *("submit", "jobs", "show", "why", "usage", "cancel", "hold", "release", "rescue", "workflows"),
    *("requeue", "signal", "update"),
    *("images", "devices", "nodes", "pools", "namespaces", "policy", "users", "tokens", "whoami"),
    *("reservations", "audit", "accounting"),
}


class LocalCluster:
    """A cluster that `refab up` starts when the `with` block begins, and `refab down` stops when it ends.

    `refab` and `json` run the command against it, and `client` is a client with an operator's token. To save time, the
    commands that only talk to the gateway run in the test's own process, unless `real_processes` is set.
    """

    def __init__(self, home, cluster_yaml=None, env=None, real_processes=False, options=()):
        self._options = options
        self._real_processes = real_processes
        self.home = Path(home)
        self.env = os.environ | {"REFAB_HOME": str(home)} | {k: v for k, v in (env or {}).items() if v is not None}
        self._cluster_yaml = cluster_yaml

    def __enter__(self):
        self.home.mkdir(parents=True, exist_ok=True)
        options = []
        if self._cluster_yaml:
            (self.home / "given.yaml").write_text(self._cluster_yaml)
            options = ["--cluster", self.home / "given.yaml"]
        self.up(*options, *self._options)
        return self

    def __exit__(self, kind, error, traceback):
        if error:
            print(self.logs())
        self.refab("down")

    def up(self, *options):
        require_servers("a local cluster")
        self.refab("up", "--detach", *options)
        self.client = Client(**json.loads((self.home / "client.json").read_text()))

    def refab(self, *args, check=True, cwd=None):
        words = [str(arg) for arg in args]
        # The environment and the current folder belong to the whole process, so only one thread may change them.
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and not self._real_processes and _IN_PROCESS_COMMANDS.intersection(words[:1]):
            done = run_in_this_process(words, self.env, cwd)
        else:
            command = [sys.executable, "-P", "-m", "refab_cli", *words]
            done = subprocess.run(
                command, env=self.env, cwd=cwd, capture_output=True, text=True, stdin=subprocess.DEVNULL
            )
        assert not (check and done.returncode), f"refab {args} exited with {done.returncode}:\n{done.stderr}"
        return done

    def json(self, *args, **options):
        at = args.index("--") if "--" in args else len(args)
        return json.loads(self.refab(*args[:at], "--json", *args[at:], **options).stdout)

    def events(self, *options):
        return [json.loads(line) for line in self.refab("events", "export", *options).stdout.splitlines()]

    def pid(self, name):
        from refab_ops.local_cluster.cluster import processes

        return next(process.pid for process in processes(self.home) if process.name == name)

    def kill(self, name):
        """`kill -9` a part, and return once the supervisor has started it again."""
        os.kill(pid := self.pid(name), signal.SIGKILL)
        wait_until(lambda: self.pid(name) not in (None, pid), f"{name} to be restarted")

    @contextmanager
    def frozen(self, name):
        """Stops a part with SIGSTOP for the length of the block, so that it neither answers nor hangs up."""
        os.kill(pid := self.pid(name), signal.SIGSTOP)
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def await_state(self, job, state):
        wait_until(lambda: self.client.job(job).state == state, f"job {job} to be {state}")
        return self.client.job(job)

    def logs(self):
        tails = ((log.name, log.read_text().splitlines()[-25:]) for log in sorted(self.home.glob("logs/*.log")))
        return "\n".join(f"{name}: {line}" for name, lines in tails for line in lines)


def fetch(local, path, token=None):
    headers = {"Authorization": f"Bearer {token or local.client.token}"}
    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=local.client.ca))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)
    with opener.open(urllib.request.Request(local.client.url + path, headers=headers)) as reply:
        return reply.read().decode()
