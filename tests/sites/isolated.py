"""Fetches a batch system or MPI, and runs its tests in a network namespace that has only loopback."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from refab_ops.programs.nats_binary import find_nats_server
from support.batch_systems import sites
from support.programs import parallel_programs

# Slurm's address look-ups fail on a host whose only IPv4 address is 127.0.0.1.
PREPARE = 'hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
ISOLATE = ["--net", "--uts", "sh", "-c", PREPARE, "sh"]

site, *options = sys.argv[1:]
os.environ["REFAB_NATS_SERVER"] = str(find_nats_server())
if site == "slurm":
    sites.fetch_slurm()
    sites.fetch_slurm_accounting()
    enter = ["unshare", *ISOLATE]
elif site == "mpi_and_pytorch":
    for name in parallel_programs.MPIS:
        parallel_programs.fetch_mpi(name)
    parallel_programs.fetch_pytorch()
    enter = ["unshare", "--mount", *ISOLATE]  # The test mounts the namespaces of its workers.
else:
    sites.fetch_htcondor()
    # HTCondor takes no jobs from root.
    enter = ["unshare", "--user", "--map-root-user", *ISOLATE, "unshare", "--map-user=65534", "--map-group=65534"]
tests = map(str, sorted(Path(__file__).parent.glob("test_*.py")))
os.execvp("unshare", [*enter, sys.executable, "-m", "pytest", "--timeout=600", *tests, "-k", site, *options])
