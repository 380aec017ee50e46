"""A job that hashes a file on the emulated FPGA function that it was given.

From this folder: refab run --function sha256 -- python3 checksum.py FILE

It needs only the standard library. Where Refab is installed, `refab.call_function("sha256", data)` does the same.
"""

import json
import os
import socket
import sys

(slot,) = json.loads(os.environ["REFAB_DEVICES"])

with socket.socket(socket.AF_UNIX) as function, open(sys.argv[1], "rb") as file:
    function.connect(slot["address"])
    function.sendfile(file)
    function.shutdown(socket.SHUT_WR)  # The result comes once the input has ended.
    print(function.makefile().read(), sys.argv[1])
