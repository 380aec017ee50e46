"""No scheduler at all: the limit for this machine."""

import os

from benchmarks.peers.serving import SLOTS, serve


def run(count: int) -> None:
    for turn in range(count + SLOTS):
        if turn >= SLOTS and os.wait()[1]:
            raise RuntimeError("a job failed")
        if turn < count:
            os.posix_spawn("/bin/true", ["/bin/true"], {})


if __name__ == "__main__":
    serve(run)
