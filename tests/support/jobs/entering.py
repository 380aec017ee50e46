"""Jobs to enter, a TCP server to run in them, and clients for it."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

from support.waiting import wait_until

REFAB = [sys.executable, "-m", "refab_cli"]
# It prints its port. The first byte of a connection chooses what it does with it.
SERVER = """
import hashlib, socket, struct, sys, threading
host = sys.argv[1]
listener = socket.create_server(
    (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, dualstack_ipv6="ffff" in host, backlog=500
)
print(listener.getsockname()[1], flush=True)
def serve(connection):
    with connection:
        kind = connection.recv(1)
        if kind == b"e":
            while data := connection.recv(1 << 20):
                connection.sendall(data)
        elif kind == b"h":
            connection.sendall(hashlib.file_digest(connection.makefile("rb"), "sha256").digest())
        elif kind == b"s":
            connection.shutdown(socket.SHUT_WR)
            print(connection.makefile().read(), flush=True)
        elif kind == b"r":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif kind == b"q":
            connection.sendall(b"x" * 300_000)
            connection.close()
            listener.shutdown(socket.SHUT_RD)
try:
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()
except OSError:
    pass
"""


@contextmanager
def running(client, command="echo ready; exec sleep 600", **options):
    """Yields the id of a job that has printed something."""
    id = client.submit(command, **options).id
    try:
        wait_until(lambda: client.job(id).state == "running" and client.logs(id), f"job {id} to print")
        yield id
    finally:
        if client.job(id).state == "running":
            client.cancel(id)


@contextmanager
def serving(client, host="127.0.0.1", script=SERVER):
    with running(client, [sys.executable, "-c", script, host]) as id:
        yield id, int(client.logs(id))


@contextmanager
def refab_process(local, *words):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*REFAB, *map(str, words)], env=local.env, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def first_line(channel):
    return next(channel.output())[0].decode().strip()


def wait_for_end_of(*pids):
    wait_until(lambda: not any(psutil.pid_exists(int(pid)) for pid in pids), "the command's processes to end")


def dial(port):
    return socket.create_connection(("127.0.0.1", port), timeout=60)


def exchange(port, data):
    """Sends the data and ends that direction, while it reads the reply to its end."""

    def send():
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)

    with dial(port) as connection, ThreadPoolExecutor() as pool, connection.makefile("rb") as reply:
        pool.submit(send)
        return reply.read()
