"""A job that sends a file through its simulated FPGA function, and checks the result against Python's own.

From this folder: refab run --function crc32 -- python3 check.py crc32 FILE

It needs only the standard library. Where Refab is installed, `refab_devices.emulated_client.call` does what `call`
does here.
"""

import base64
import json
import os
import socket
import sys
import zlib
from pathlib import Path

REFERENCES = {"crc32": lambda data: zlib.crc32(data).to_bytes(4, "big"), "base64": base64.b64encode}


def call(address: str, data: bytes) -> bytes:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        try:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)  # The last byte carries s_axis_tlast.
            result = connection.makefile("rb").read()
        except ConnectionError:
            result = b""
    if not result:
        reason = Path(f"{address}.error")
        sys.exit(reason.read_text().strip() if reason.exists() else "the instance is busy, or was reprogrammed")
    return result


def main() -> None:
    if len(sys.argv) != 3 or sys.argv[1] not in REFERENCES:
        sys.exit(f"usage: check.py {'|'.join(REFERENCES)} FILE")
    function, file = sys.argv[1:]
    instances = [one for one in json.loads(os.environ.get("REFAB_DEVICES", "[]")) if one["function"] == function]
    if not instances:
        sys.exit(f"this job has no {function} instance; run it with `refab run --function {function}`")

    data = Path(file).read_bytes()
    result = call(instances[0]["address"], data)
    shown = result.hex() if function == "crc32" else f"{len(result)} characters"
    summary = f"{function} of {file} ({len(data)} bytes) on simulated {instances[0]['device']}: {shown}"
    if result != REFERENCES[function](data):
        sys.exit(f"{summary}, which differs from Python's result")
    print(f"{summary}, the same as Python's result")


if __name__ == "__main__":
    main()
