"""Runs a Compose project's containers as plain processes, from its own commands, variables, mounts and health checks.

Host names and ports become loopback's, and each container's paths a folder's. Nothing of the images is used.
"""

import os
import pwd
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from refab_ops.compose.mounts import write_mounted
from refab_ops.local_cluster.ports import free_port
from refab_ops.programs.nats_binary import find_nats_server
from support.postgres_binaries import find_postgres
from support.waiting import wait_until

_PATHS = r"(?<![\w/])/(run/secrets|var/lib/refab|dev/shm|etc/refab|data|prometheus|docker-entrypoint-initdb)\b"
_REFAB = Path(sys.executable).with_name("refab")
_PORTS = "4222|6222|8222|5432|8400|9090"
# What the official image's entry point does with a new volume.
_POSTGRES_ENTRY_POINT = """#!/bin/sh -e
if [ ! -e "$PGDATA/PG_VERSION" ]; then
    echo "$POSTGRES_PASSWORD" > "$HOME/password"
    initdb -U postgres --auth-local=trust --auth-host=scram-sha-256 --pwfile="$HOME/password" -E UTF8 --no-sync
    pg_ctl -w -t 300 start -o "-c listen_addresses='' -k $HOME"
    for script in "$HOME"/docker-entrypoint-initdb.d/*.sql; do
        psql -v ON_ERROR_STOP=1 -X -h "$HOME" -U postgres -f "$script"
    done
    pg_ctl -w -t 300 -m fast stop
fi
exec "$@" -h 127.0.0.1 -k "$PGDATA"
"""


def free_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(free_port())
    return list(ports)


class Rehearsal:
    def __init__(self, project, refab=_REFAB, tools=()):
        self.project, self._refab, self._tools = project, refab, [str(tool.parent) for tool in tools]
        self.services = project.config("--profile", "*")["services"]
        self.processes = {}
        self._started_from = {}
        self._ports = {
            (name, str(port["target"])): port["published"]
            for name, service in self.services.items()
            for port in service.get("ports", ())
        }

    def __enter__(self):
        # Not under pytest's own folder, which PostgreSQL's user could not enter.
        self.root = Path(tempfile.mkdtemp(prefix="refab-rehearsal-"))
        self.root.chmod(0o755)
        return self

    def __exit__(self, kind, error, traceback):
        if error:
            for log in sorted(self.root.glob("*.log")):
                print(*(f"{log.stem}: {line}" for line in log.read_text().splitlines()[-12:]), sep="\n")
        with ExitStack() as stopping:  # The worker first and the servers last, each even if one before it fails.
            stopping.callback(shutil.rmtree, self.root)
            for name in reversed(self._in_stopping_order(self.processes)):
                stopping.callback(self.stop, name)

    def up(self):
        """As `docker compose up --wait` does."""
        waiting = [name for name, service in self.services.items() if "profiles" not in service]
        while waiting := [name for name in waiting if name not in self.processes]:
            ready = [name for name in waiting if set(self.services[name].get("depends_on", ())).isdisjoint(waiting)]
            self.start(*ready)

    def start(self, *names, **variables):
        for name in names:
            self._mount(name)
            self._started_from[name] = self._definition(name)
            with (self.root / f"{name}.log").open("ab") as log:
                command, options = self._prepare(name, self._command(name), variables)
                self.processes[name] = subprocess.Popen(
                    command, stdout=log, stderr=log, start_new_session=True, **options
                )
        for name in names:
            wait_until(partial(self._has_started, name), f"{name} to be healthy", 300)
        self._list()

    def stop(self, name, how=None):
        usual = signal.SIGINT if name == "postgres" else signal.SIGTERM  # As each image's STOPSIGNAL is.
        (process := self.processes.pop(name)).send_signal(how or usual)
        try:
            process.wait(60)
        finally:
            process.kill()
        for pulse in (self.root / name / "dev/shm").glob("*"):
            pulse.unlink()
        self._list()

    def is_healthy(self, name):
        kind, *words = self.services[name]["healthcheck"]["test"]
        return not self.exec(name, *(["sh", "-c", *words] if kind == "CMD-SHELL" else words), check=False).returncode

    def exec(self, name, *words, check=True, input=b""):
        self._mount(name)
        command, options = self._prepare(name, words, {})
        done = subprocess.run(command, capture_output=True, input=input, **options)
        assert not (check and done.returncode), done.stderr.decode()
        return done

    def perform_execs(self):
        for words in self.project.take_calls():
            if words[0] == "exec":
                self.compose(*words)

    def compose(self, *words, input=b""):
        """Does what `docker compose` would with the calls that `refab deploy` and the Makefile make."""
        if words[0] == "--profile":
            words = words[2:]
        match words:
            case ["build"]:
                self._refab = _REFAB
            case ["rm", "--stop", "--force", *names] | ["stop", *names]:
                for name in self._in_stopping_order(self.processes.keys() & names):
                    self.stop(name)
            case ["exec", "-T", name, "sh", "-ec", script]:
                self.exec(name, "sh", "-ec", script.replace("kill -HUP 1", f"kill -HUP {self.processes[name].pid}"))
            case ["run", "--rm", "-T", "tools", *arguments]:
                self.exec("tools", "refab", *arguments, input=input)
            case ["up", "--wait", *rest]:
                self.services = self.project.config("--profile", "*")["services"]
                only = {word for word in rest if not word.startswith("--")}
                changed = {name for name in self.processes if self._started_from[name] != self._definition(name)}
                for name in self._in_stopping_order(changed & only if only else changed):
                    self.stop(name)
                self.start(*only - self.processes.keys()) if only else self.up()
            case _:
                raise AssertionError(f"the rehearsal cannot do `docker compose {' '.join(words)}`")

    def _definition(self, name):
        """Compose replaces a container when this changes. Only Refab's own containers have `init`."""
        return self.services[name], "init" in self.services[name] and self._refab

    def _in_stopping_order(self, names):
        return sorted(names, key=lambda name: (name != "worker", "init" not in self.services[name]))

    def port(self, name, inside):
        while (name, str(inside)) not in self._ports:
            if (port := str(free_port())) not in self._ports.values():
                self._ports[name, str(inside)] = port
        return self._ports[name, str(inside)]

    def variables(self, name):
        given = self.services[name].get("environment", {})
        return {key: self._translated(name, value) for key, value in given.items()}

    def _has_started(self, name):
        assert self.processes[name].poll() is None, f"{name} has ended"
        return self.is_healthy(name) or time.sleep(0.5)  # Each check starts processes.

    def _list(self):
        self.project.list_containers({"Service": n, "State": "running", "Health": "healthy"} for n in self.processes)

    def _command(self, name):
        command = self.services[name]["command"]
        if name == "prometheus":
            return ["prometheus", *command, "--web.listen-address=0.0.0.0:9090"]
        return ["refab", *command] if self.services[name].get("build", {}).get("target") == "refab" else command

    def _prepare(self, name, words, more):
        home = self.root / name
        path = [str(self._refab.parent), str(find_nats_server().parent), *self._tools, os.defpath]
        variables, options = {"HOME": str(home), "LANG": "C.UTF-8"}, {}
        if name == "postgres":
            programs, libraries = find_postgres()
            write_mounted(entry := home / "docker-entrypoint.sh", _POSTGRES_ENTRY_POINT)
            entry.chmod(0o755)
            path[:0] = [str(home), str(programs)]
            variables |= libraries | {"PGDATA": f"{home}/var/lib/postgresql/data", "PGPORT": self.port(name, 5432)}
            variables["PGHOST"] = variables["PGDATA"]
            options = _not_root()
        elif os.geteuid() == 0:  # In a container it would not be.
            variables |= {"REFAB_UNIX_USER": "root", "REFAB_ALLOW_ROOT_JOBS": "true"}
        variables |= self.variables(name) | more | {"PATH": os.pathsep.join(path)}
        return [self._translated(name, word) for word in words], options | {"env": variables, "cwd": home}

    def _translated(self, name, text):
        def address(found):
            host = name if found[1] in ("0.0.0.0", "127.0.0.1") else found[1]
            assert self.services[host]["networks"].keys() & self.services[name]["networks"], f"{name} cannot see {host}"
            return f"127.0.0.1:{self.port(host, found[2])}"

        if re.fullmatch(_PORTS, text):
            return self.port(name, text)
        hosts = "|".join(map(re.escape, ("0.0.0.0", "127.0.0.1", *self.services)))
        text = re.sub(rf"\b({hosts}):({_PORTS})\b", address, text).replace("0.0.0.0", "127.0.0.1")
        return re.sub(_PATHS, lambda found: f"{self.root / name}{found[0]}", text)

    def _mount(self, name):
        home = self.root / name
        _folder(home / "dev/shm", name)
        _folder(home, name)
        for mount in self.services[name]["volumes"]:
            source, target = Path(mount["source"]), home / mount["target"].lstrip("/")
            if mount["type"] == "volume":
                _link(target, _folder(self.root / "volumes" / source, name))
                continue
            for file in source.iterdir() if source.is_dir() else [source]:
                inside = target / file.name if source.is_dir() else target
                inside.parent.mkdir(parents=True, exist_ok=True)
                if file.name in ("nats.conf", "prometheus.yml"):
                    write_mounted(inside, self._translated(name, file.read_text()))
                elif name == "postgres":  # Its user could not follow a link.
                    write_mounted(inside, file.read_text())
                else:
                    _link(inside, file)


def _not_root():
    nobody = pwd.getpwnam("nobody")
    return {} if os.geteuid() else {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _folder(path, container):
    path.mkdir(parents=True, exist_ok=True)
    if container == "postgres" and (owner := _not_root()):
        os.chown(path, owner["user"], owner["group"])
    return path


def _link(path, to):
    if not path.is_symlink():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(to)
