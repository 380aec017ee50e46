"""A real local cluster, driven as users drive it: through the `refab` command and the client."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from refab import Client
from support.selection import require_servers
from support.waiting import wait_until


class LocalCluster:
    def __init__(self, home, cluster_yaml=None, env=None):
        self.home = Path(home)
        self.env = os.environ | {"REFAB_HOME": str(home)} | {k: v for k, v in (env or {}).items() if v is not None}
        self._cluster_yaml = cluster_yaml

    def __enter__(self):
        self.home.mkdir(parents=True, exist_ok=True)
        options = []
        if self._cluster_yaml:
            (self.home / "given.yaml").write_text(self._cluster_yaml)
            options = ["--cluster", self.home / "given.yaml"]
        self.up(*options)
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
        command = [sys.executable, "-P", "-m", "refab_cli", *map(str, args)]
        done = subprocess.run(command, env=self.env, cwd=cwd, capture_output=True, text=True, stdin=subprocess.DEVNULL)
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

    def await_state(self, job, state):
        wait_until(lambda: self.client.job(job).state == state, f"job {job} to be {state}")
        return self.client.job(job)

    def logs(self):
        tails = ((log.name, log.read_text().splitlines()[-25:]) for log in sorted(self.home.glob("logs/*.log")))
        return "\n".join(f"{name}: {line}" for name, lines in tails for line in lines)
