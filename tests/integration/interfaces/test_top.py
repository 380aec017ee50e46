"""`refab top` on a real terminal."""

import os
import pty
import select
import subprocess
import sys
import termios

import pytest

from support.cluster import LocalCluster
from support.waiting import wait_until

CLUSTER = "nodes: [{name: n1, cpus: 8, memory: 8G}]"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER) as cluster:
        yield cluster


def test_top_follows_the_cluster_and_leaves_the_terminal_as_it_was(local):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 100))
    modes, screen = termios.tcgetattr(theirs), bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return text in screen

    command = [sys.executable, "-m", "refab_cli", "top", "--interval", "200ms"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=local.env | {"TERM": "xterm"}) as top:
        try:
            wait_until(lambda: shows(b"1 ready"), "the first screen")
            job = local.client.submit(["sleep", "600"], name="[b]late").id
            wait_until(lambda: shows(b"[b]late"), "the new job")
            local.client.cancel(job)
            os.write(ours, b"q")
            wait_until(lambda: shows(b"\x1b[?1049l"), "the old screen")
            assert top.wait() == 0
        finally:
            top.kill()
    assert termios.tcgetattr(theirs) == modes
    os.close(ours)
    os.close(theirs)
