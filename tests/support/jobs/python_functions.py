"""Functions for the tests of executors. This module imports little, because each interpreter on a node imports it."""

import os
import time


class Refusal(Exception):
    pass


class NeedsTwoArguments(Exception):
    """By itself, pickle cannot make it again from its `args`."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def square(number):
    return number * number


def arguments(*args, **kwargs):
    return args, kwargs


def refuse(reason):
    raise Refusal(reason)


def wait_for_file(path, value=None):
    """Makes PATH.started, and returns once PATH exists."""
    with open(f"{path}.started", "a") as file:
        print(os.getpid(), os.getppid(), file=file)
    deadline = time.monotonic() + 100
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.01)
    return value


def started_pids(path):
    """The pids of the first call that waits for the file, and of its parent. It is empty before that has started."""
    try:
        with open(f"{path}.started") as file:
            return [int(pid) for pid in file.readline().split()]
    except FileNotFoundError:
        return []


def has_ended(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return True
