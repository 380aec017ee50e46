"""One job of the demo, which passes its file through the FPGA function that it was granted.

Its arguments are the folder for results, and the files of all the array's jobs.
"""

import os
import sys
from pathlib import Path

from refab import job_devices


def main() -> None:
    results, *files = map(Path, sys.argv[1:])
    source = files[int(os.environ["REFAB_ARRAY_INDEX"])]
    (instance,) = job_devices()
    result = instance.call(source.read_bytes())
    (results / f"{source.name}.{instance.function}").write_bytes(result)
    print(f"{instance.function} of {source} on emulated {instance.device}: {len(result)} bytes")


if __name__ == "__main__":
    main()
