"""Makes trees of folders that are too deep for `os.makedirs`. It also runs as a job's script."""

import os
import sys


def nest(top, depth):
    """Makes `top/d/d/.../d/file`, which holds the word `deep`."""
    folder = os.open(top, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir("d", dir_fd=folder)
        inner = os.open("d", os.O_RDONLY, dir_fd=folder)
        os.close(folder)
        folder = inner
    with open(os.open("file", os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=folder), "w") as file:
        file.write("deep")
    os.close(folder)


if __name__ == "__main__":
    nest(".", int(sys.argv[1]))
