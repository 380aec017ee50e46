import os
import shutil
import subprocess

from refab_common.system.processes import read_process_stat


def test_a_process_is_read_from_its_start_to_its_end_whatever_its_name(tmp_path):
    program = shutil.copy("/bin/sh", tmp_path / "a) Z (b")
    with subprocess.Popen([program, "-c", "read line"], stdin=subprocess.PIPE) as child:
        running = read_process_stat(child.pid)
        assert (running.parent, running.threads, running.has_ended) == (os.getpid(), 1, False)
        assert running.start_tick >= read_process_stat(os.getpid()).start_tick
        child.stdin.close()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert read_process_stat(child.pid).has_ended
    assert read_process_stat(child.pid) is None
