"""A real Slurm and a real personal HTCondor, from Debian's packages.

Both bind to whatever they find, so they refuse to start outside a network namespace that has only loopback.
`make test-slurm` and `make test-htcondor` enter one.
"""

import os
import re
import shlex
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from refab_ops.programs.system_packages import unpack_package, user_cache
from support.waiting import wait_until

SLURMDBD_PORT = 6819

SLURM_CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={run}/munge.sock
PluginDir={plugins}
PlugStackConfig={run}/plugstack.conf
StateSaveLocation={run}
SlurmdSpoolDir={run}/%n
SlurmctldPidFile={run}/slurmctld.pid
SlurmdPidFile={run}/%n.pid
SlurmdParameters=config_overrides
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=one Port=17001 NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=4096
NodeName=two Port=17002 NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=4096
PartitionName=main Nodes=one Default=YES State=UP
PartitionName=wide Nodes=one,two State=UP
"""

SLURM_ACCOUNTING_CONFIG = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={run}/munge.sock
"""

SLURMDBD_CONFIG = """\
DbdHost=localhost
DbdAddr=127.0.0.1
SlurmUser=root
AuthInfo=socket={run}/munge.sock
PluginDir={plugins}
PidFile={run}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""

CONDOR_CONFIG = """\
RELEASE_DIR = {programs}
BIN = {programs}
SBIN = {programs}
LIBEXEC = {programs}
LOCAL_DIR = {run}
LOG = {run}
LOCK = {run}
RUN = {run}
SPOOL = {run}/spool
EXECUTE = {run}/execute
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
CONDOR_HOST = 127.0.0.1
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
ENABLE_IPV6 = false
USE_SHARED_PORT = false
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = 127.0.0.1
ALLOW_WRITE = 127.0.0.1
ALLOW_DAEMON = 127.0.0.1
ALLOW_NEGOTIATOR = 127.0.0.1
ALLOW_ADMINISTRATOR = 127.0.0.1
UID_DOMAIN = localhost
FILESYSTEM_DOMAIN = localhost
NUM_CPUS = 2
MEMORY = 4096
RUNBENCHMARKS = false
STARTD_DETECT_GPUS =
DOCKER =
SINGULARITY =
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
ENABLE_KERNEL_TUNING = false
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_MIN_INTERVAL = 0
NEGOTIATOR_CYCLE_DELAY = 0
SCHEDD_MIN_INTERVAL = 0
UPDATE_INTERVAL = 2
"""


def fetch_slurm():
    return unpack_package("slurm-wlm", user_cache())


def fetch_slurm_accounting():
    """`sacct` needs Slurm's database daemon, which in turn needs MariaDB."""
    return unpack_package("slurmdbd", user_cache()), unpack_package("mariadb-server", user_cache())


def fetch_htcondor():
    """Debian has it from release 13 on. conda-forge's package has the commands, but none of the daemons."""
    return unpack_package("condor", user_cache(), release="trixie")


def require_isolation():
    assert [name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"], "run this through its make target"


def _is_up(interface):
    return subprocess.check_output(["ip", "-o", "link", "show", "up", "dev", interface])


@contextmanager
def _daemon(command, run, env):
    with (run / f"{Path(command[0]).name}.out").open("a") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, cwd=run)
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def ask(env, *command):
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=60).stdout.split()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def _slurm_accounting(run, env):
    slurmdbd, mariadb = fetch_slurm_accounting()
    plugins = next(slurmdbd.glob("usr/lib/*/slurm-wlm"))
    libraries = [plugins, plugins.parent, *mariadb.glob("usr/lib/*-linux-*")]
    env = env | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries))}
    (run / "slurmdbd.conf").write_text(SLURMDBD_CONFIG.format(run=run, plugins=plugins))
    (run / "slurmdbd.conf").chmod(0o600)
    (run / "mariadb").mkdir()
    database = [
        *(mariadb / "usr/sbin/mariadbd", "--no-defaults", "--user=root", "--skip-grant-tables"),
        *(f"--basedir={mariadb}/usr", f"--datadir={run}/mariadb", f"--socket={run}/mariadb.sock"),
        *("--bind-address=127.0.0.1", "--innodb-flush-log-at-trx-commit=0"),
    ]
    with _daemon(database, run, env):
        wait_until((run / "mariadb.sock").exists, "MariaDB")
        with _daemon([slurmdbd / "usr/sbin/slurmdbd", "-D"], run, env):
            wait_until(lambda: _is_listening(SLURMDBD_PORT), "slurmdbd")
            yield


@contextmanager
def slurm(run, accounting=False, gpus=False):
    """Yields the variables that its commands need. The default partition has one node, and `wide` has two.

    With `gpus`, each node claims one GPU, whose device file is /dev/zero.
    """
    require_isolation()
    root = fetch_slurm()
    plugins, sbin = next(root.glob("usr/lib/*/slurm-wlm")), root / "usr/sbin"
    env = {
        "PATH": f"{root}/usr/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
        "SLURM_CONF": f"{run}/slurm.conf",
    }
    config = SLURM_CONFIG + (SLURM_ACCOUNTING_CONFIG if accounting else "")
    if gpus:
        config = "GresTypes=gpu\n" + config.replace("RealMemory=4096", "RealMemory=4096 Gres=gpu:1")
        (run / "gres.conf").write_text("Name=gpu File=/dev/zero\n")
    (run / "slurm.conf").write_text(config.format(run=run, plugins=plugins))
    subprocess.run([sbin / "mungekey", "--create", f"--keyfile={run}/munge.key"], env=env, check=True)
    files = [f"--{kind}-file={run}/munge.{kind}" for kind in ("key", "pid", "seed")]
    munged = [sbin / "munged", "--foreground", "--force", "--origin=127.0.0.1", f"--socket={run}/munge.sock", *files]
    with ExitStack() as daemons:
        daemons.enter_context(_daemon(munged, run, env))
        wait_until((run / "munge.sock").exists, "munged")
        if accounting:
            daemons.enter_context(_slurm_accounting(run, env))
        (run / "slurmctld").symlink_to(sbin / "slurmctld-wlm")  # Its accounting crashes if it has another name.
        daemons.enter_context(_daemon([run / "slurmctld", "-D", "-i"], run, env))
        (run / "slurmd").symlink_to(sbin / "slurmd-wlm")  # It finds no GPUs if it has another name.
        for node in ("one", "two"):
            (run / node).mkdir()
            slurmd = [run / "slurmd", "-D", "-N", node, "-d", sbin / "slurmstepd-wlm"]
            daemons.enter_context(_daemon(slurmd, run, env))
        wait_until(lambda: ask(env, "sinfo", "-h", "-o", "%T") == ["idle"], "idle nodes")
        try:
            yield env
        finally:
            if left := ask(env, "squeue", "-h", "-o", "%F"):  # scancel refuses a folded id such as 9_[1-9%2].
                ask(env, "scancel", *left)
                wait_until(lambda: not ask(env, "squeue", "-h"), "an empty queue")


@contextmanager
def htcondor(run):
    """Its programs run with their own release's libraries, and its jobs with this machine's."""
    require_isolation()
    root, programs = fetch_htcondor(), run / "programs"
    for folder in (programs, run / "spool", run / "execute"):
        folder.mkdir()
    loader = next(root.glob("usr/lib/*/ld-linux-*"))
    start = [str(loader), "--library-path", f"{loader.parent}:{root}/usr/lib/condor:{root}/usr/lib"]
    for program in root.glob("usr/*bin/condor_*"):
        wrapper = programs / program.name
        wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([*start, str(program)])} "$@"\n')
        wrapper.chmod(0o755)
    (run / "config").write_text(CONDOR_CONFIG.format(run=run, programs=programs))
    env = {"PATH": f"{programs}:{os.environ['PATH']}", "CONDOR_CONFIG": f"{run}/config"}
    with _daemon([programs / "condor_master", "-f"], run, env):
        wait_until(lambda: ask(env, "condor_status", "-af", "Name"), "a slot")
        wait_until(lambda: re.search("Total", " ".join(ask(env, "condor_q"))), "the queue")
        yield env
