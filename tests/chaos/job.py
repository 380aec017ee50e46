"""The job of the load. It notes its start and end in one file that all jobs append to, so the file's order is time's.

It runs as a script without site-packages. Arguments: its submission's name, seconds, failures, lines of output.
An image build also gets the folder of that file, since it starts in a sandbox.
"""

import json
import os
import socket
import sys
import time


def output_of(job, attempt, lines):
    return "".join(f"job {job} attempt {attempt} line {line}\n" for line in range(lines)).encode()


def note(**fields):
    witness = os.open("witness", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    os.write(witness, json.dumps(fields).encode() + b"\n")
    os.close(witness)


def main(name, seconds, failures, lines, folder=None):
    if folder:
        os.link("design", "image.bin")
        os.chdir(folder)
    job, attempt = os.environ["REFAB_JOB_ID"], int(os.environ["REFAB_ATTEMPT"])
    addresses = [device["address"] for device in json.loads(os.environ["REFAB_DEVICES"])]
    note(at="start", job=job, attempt=attempt, name=name, node=os.environ["REFAB_NODE"], instances=addresses)
    output, code, intact = output_of(job, attempt, int(lines)), int(attempt <= int(failures)), True
    sys.stdout.buffer.write(output[: len(output) // 2])
    sys.stdout.buffer.flush()
    try:
        # One call lasts for the whole job. An emulated instance takes no second caller, and a load cuts the call off.
        calls = [socket.socket(socket.AF_UNIX) for _ in addresses]
        for call, address in zip(calls, addresses, strict=True):
            call.connect(address)
            call.sendall(b"echo")
        time.sleep(float(seconds))
        for call in calls:
            call.shutdown(socket.SHUT_WR)
            intact &= call.makefile("rb").read() == b"echo"
    except OSError:
        intact = False
    sys.stdout.buffer.write(output[len(output) // 2 :])
    sys.stdout.buffer.flush()
    note(at="end", job=job, attempt=attempt, code=code, intact=intact)
    os._exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
