"""How a job calls a function of an emulated FPGA."""

import socket


def call(address: str, data: bytes) -> bytes:
    """The result from the instance at `address`, as REFAB_DEVICES gives it. Raises ConnectionError if there is none."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return b"".join(iter(lambda: connection.recv(1 << 18), b""))
    except OSError as error:
        raise ConnectionError(
            f"the emulated function at {address} is serving another caller, or its region was reprogrammed ({error})"
        ) from error
