"""A job that sends a file through its simulated FPGA function, and checks the result against Python's own.

From this folder: refab run --function crc32 -- python3 check.py crc32 FILE
"""

import base64
import sys
import zlib
from pathlib import Path

from refab import RefabError, call_function, job_devices

REFERENCES = {"crc32": lambda data: zlib.crc32(data).to_bytes(4, "big"), "base64": base64.b64encode}


def main() -> None:
    if len(sys.argv) != 3 or sys.argv[1] not in REFERENCES:
        sys.exit(f"usage: check.py {'|'.join(REFERENCES)} FILE")
    function, file = sys.argv[1:]
    data = Path(file).read_bytes()
    try:
        result = call_function(function, data)
    except RefabError as error:
        sys.exit(str(error))
    shown = result.hex() if function == "crc32" else f"{len(result)} characters"
    summary = f"{function} of {file} ({len(data)} bytes) on simulated {job_devices()[0].device}: {shown}"
    if result != REFERENCES[function](data):
        sys.exit(f"{summary}, which differs from Python's result")
    print(f"{summary}, the same as Python's result")


if __name__ == "__main__":
    main()
