"""One job of the demo, which passes its file through the FPGA function that it was granted.

Its arguments are the folder for results, and the files of all the array's jobs.
"""

import json
import os
import sys
from pathlib import Path

from refab_devices.emulated_client import call


def main() -> None:
    results, *files = map(Path, sys.argv[1:])
    source = files[int(os.environ["REFAB_ARRAY_INDEX"])]
    (grant,) = json.loads(os.environ["REFAB_DEVICES"])
    result = call(grant["address"], source.read_bytes())
    (results / f"{source.name}.{grant['function']}").write_bytes(result)
    print(f"{grant['function']} of {source} on emulated {grant['device']}: {len(result)} bytes")


if __name__ == "__main__":
    main()
