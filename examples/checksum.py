"""A job that hashes a file on the emulated FPGA function that it was given.

From this folder: refab run --function sha256 -- python3 checksum.py FILE
"""

import sys
from pathlib import Path

from refab import call_function

digest = call_function("sha256", Path(sys.argv[1]).read_bytes())
print(digest.decode(), sys.argv[1])
