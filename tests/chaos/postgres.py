"""A PostgreSQL server for each seed, so that it can be killed."""

import functools
import os
import pwd
import secrets
import subprocess
import threading

from chaos.processes import ServerProcess
from support.programs.postgres_binaries import find_postgres

PASSWORD = secrets.token_hex(16)
SETTINGS = ("shared_buffers=16MB", "dynamic_shared_memory_type=mmap", "max_wal_size=16MB", "min_wal_size=2MB")

_MAKING = threading.Lock()


def postgres_on(disk, port, log, templates, services):
    """The server, not yet started, and REFAB_DATABASE_URL."""
    with _MAKING:
        template, programs, options = _template(templates, services)
    subprocess.run(["cp", "-a", template, disk / "data"], check=True)
    command = [programs / "postgres", "-D", disk / "data", "-h127.0.0.1", f"-p{port}", "-k", ""]
    server = ServerProcess("postgres", disk, [*command, *(f"-c{setting}" for setting in SETTINGS)], log, **options)
    return server, f"postgresql://refab:{PASSWORD}@127.0.0.1:{port}/refab_{{service}}"


@functools.cache
def _template(folder, services):
    programs, variables = find_postgres()
    options = {"cwd": "/", "env": os.environ | variables | {"LC_ALL": "C"}}
    folder.mkdir(mode=0o700)
    (password := folder / "password").write_text(PASSWORD)
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
        nobody = pwd.getpwnam("nobody")
        options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        for path in (folder, password):
            os.chown(path, nobody.pw_uid, nobody.pw_gid)
    flags = ["-Urefab", "-Amd5", f"--pwfile={password}", "-EUTF8", "--no-sync", "--wal-segsize=1"]
    subprocess.run([programs / "initdb", folder / "data", *flags], check=True, stdout=subprocess.DEVNULL, **options)
    # The services would make them, but again in every seed.
    statements = "".join(f"CREATE DATABASE refab_{name}\n" for name in services).encode()
    alone = [programs / "postgres", "--single", "-F", "-D", folder / "data", "postgres"]
    subprocess.run(alone, input=statements, check=True, capture_output=True, **options)
    return folder / "data", programs, options
