"""Lets a job use an emulated or a simulated FPGA. The addresses are those in the job's REFAB_DEVICES."""

import hashlib
import json
import socket
from collections.abc import Mapping
from pathlib import Path

from refab_devices.emulated_region import LOAD


class DesignError(ConnectionError):
    """A simulated design gave no complete result. The message says why."""


def call(address: str, data: bytes, timeout: float | None = None) -> bytes:
    """Sends data to the instance at `address` and returns its result.

    Raises ConnectionError or DesignError if there is none.
    """
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            connection.connect(address)
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            result = b"".join(iter(lambda: connection.recv(1 << 18), b""))
    except OSError as error:
        if isinstance(error, ConnectionResetError | BrokenPipeError):
            _raise_design_error(address)
        raise ConnectionError(
            f"the function at {address} is serving another caller, or its region was reprogrammed ({error})"
        ) from error
    if not result:  # If no data was sent, a failure shows as an empty result and not as a reset.
        _raise_design_error(address)
    return result


def error_file(address: str) -> Path:
    """Returns the file in which a simulated instance says why its latest call failed. The next call removes it."""
    return Path(f"{address}.error")


def _raise_design_error(address: str) -> None:
    try:
        reason = error_file(address).read_text(errors="replace")
    except OSError:
        return
    raise DesignError(reason.strip()) from None


def load(region_address: str, name: str, functions: Mapping[str, int], type: str = "emu") -> None:
    """Loads an image into a whole region without telling Refab, as a host program does on real hardware."""
    identity = identity_of(name, type, functions, None)
    answer = call(region_address, LOAD + json.dumps(orders_for(region_address, identity, functions)).encode())
    if answer != identity.encode():
        raise ConnectionError(f"the emulated region at {region_address} did not load {name}")


def instance_address(region_address: str, function: str, instance: int = 0) -> str:
    """Returns the socket of one instance in a region. Long names are shortened, since a socket's path is limited."""
    short = function if len(function) <= 32 else f"{function[:16]}~{_digest(function)}"
    return f"{region_address.removesuffix('control')}{short}-{instance}"


def identity_of(name: str, type: str, functions: Mapping[str, int], file: str | None) -> str:
    """Returns the identity that an emulated region reports while it holds this image."""
    return f"{name}@{_digest(json.dumps([type, dict(functions), file], sort_keys=True))}"


def orders_for(region_address: str, identity: str, functions: Mapping[str, int]) -> dict[str, object]:
    """Returns the *orders* that tell a region's process its identity, and which function to serve on each socket."""
    instances = {
        instance_address(region_address, function, instance): function
        for function, count in functions.items()
        for instance in range(count)
    }
    return {"identity": identity, "instances": instances}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
