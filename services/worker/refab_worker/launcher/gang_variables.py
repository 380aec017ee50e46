"""Gives the members of a gang the variables by which PyTorch and `torchrun` find each other.

The PET_ variables, from which `torchrun` takes its defaults, are left unset. They would join the members of a gang in
which each runs a `torchrun` of its own.
"""

import errno
import os
import socket
import zlib

from refab_common.system.interfaces import interface_with
from refab_worker.launcher.program import CannotStart

PORTS = range(10_000, 20_000)
"""These are below the ports that Linux gives to outgoing connections, and below those of step daemons."""


def torch_variables(variables: dict[bytes, bytes], environment_file: str | None) -> dict[bytes, bytes]:
    """Returns those that the submitter has not set. A batch script on several nodes gets none, since it has `srun`."""
    if b"REFAB_TASKS" in variables and variables.get(b"SLURM_JOB_NUM_NODES") != b"1":
        return {}
    rank = variables[b"REFAB_GANG_RANK"]
    peers = variables.get(b"REFAB_GANG_PEERS", b"").split(b",")
    own_address = {b"%d" % position: peer for position, peer in enumerate(peers)}.get(rank)
    if not own_address:  # The job is in no gang, and its submitter has set the rank.
        return {}
    address = variables.get(b"MASTER_ADDR") or peers[0]
    port = variables.get(b"MASTER_PORT") or b"%d" % _choose_port(variables, environment_file)
    defaults = {
        b"MASTER_ADDR": address,
        b"MASTER_PORT": port,
        b"RANK": rank,
        b"WORLD_SIZE": b"%d" % len(peers),
        b"NODE_RANK": rank,
        # Each member sees only its own GPUs, so it is as if it were alone on its node.
        b"LOCAL_RANK": b"0",
        b"LOCAL_WORLD_SIZE": b"1",
    }
    # By itself, PyTorch's Gloo uses the address of the host name, which on many systems is on loopback.
    if interface := interface_with(os.fsdecode(own_address)):
        defaults[b"GLOO_SOCKET_IFNAME"] = interface.encode()
    return {name: value for name, value in defaults.items() if not variables.get(name)}


def _choose_port(variables: dict[bytes, bytes], environment_file: str | None) -> int:
    """All members derive the same port from what they have in common, and the first one checks that it is free.

    If it is not, the attempt is lost, which uses up no retry, and the next attempt has another port.
    """
    gang = variables[b"REFAB_JOB_ID"].partition(b".")[0]
    # The file's name is a digest, which tells apart the gangs of two clusters that share a machine.
    shared = (gang, variables[b"REFAB_ATTEMPT"], os.fsencode(os.path.basename(environment_file or "")))
    port = PORTS[zlib.crc32(b" ".join(shared)) % len(PORTS)]
    if variables[b"REFAB_GANG_RANK"] == b"0":
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("", port))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise CannotStart("lost", None, f"its MASTER_PORT, {port}, was in use") from error
    return port
