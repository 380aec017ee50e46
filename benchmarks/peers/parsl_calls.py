"""Parsl as in `parsl_htex`, with a Python function that does nothing in place of /bin/true."""

from benchmarks.peers.parsl_htex import serve_calls_of


def trivial() -> int:
    return 1


if __name__ == "__main__":
    serve_calls_of(trivial)
