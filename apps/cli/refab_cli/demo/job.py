"""One job of the demo: passes its file through the function that it was given. Arguments: results folder, files."""

import json
import os
import sys
from pathlib import Path

from refab_devices.emulated_client import call


def main() -> None:
    results, *files = map(Path, sys.argv[1:])
    source = files[int(os.environ["REFAB_ARRAY_INDEX"])]
    (slot,) = json.loads(os.environ["REFAB_DEVICES"])
    result = call(slot["address"], source.read_bytes())
    (results / f"{source.name}.{slot['function']}").write_bytes(result)
    print(f"{slot['function']} of {source} on emulated {slot['device']}: {len(result)} bytes")


if __name__ == "__main__":
    main()
