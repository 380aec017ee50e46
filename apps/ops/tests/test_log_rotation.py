import gzip
import json
import os
import subprocess
import sys
import time

from refab_common.system.retention import DAY, Retention
from refab_common.units import KIB
from refab_ops.local_cluster.supervision.log_rotation import LogRotation
from refab_ops.local_cluster.supervision.process_records import log_tail

SERVICE = """
import logging
from refab_common.system.service_log import start_logging
start_logging()
for number in range(3000):
    logging.info('line "%d"\\n', number, extra={"number": number})
    if number % 1000 == 999:
        input()
raise KeyError("the end")
"""


def rotated(folder, part="*"):
    return sorted(folder.glob(f"rotated/{part}/*"))


def test_a_running_services_log_is_structured_and_loses_no_line_to_rotation(tmp_path):
    rotation, live = LogRotation(tmp_path, Retention(segment_size=4 * KIB)), tmp_path / "monitor.log"
    with live.open("ab") as log:
        service = subprocess.Popen([sys.executable, "-c", SERVICE], stdin=subprocess.PIPE, stderr=log, bufsize=0)
    with service:
        for _ in range(3):
            while not rotation.sweep(time.time()):
                time.sleep(0.01)
            service.stdin.write(b"\n")
    assert "KeyError: 'the end'" in log_tail(live)
    LogRotation(tmp_path, Retention()).sweep(time.time() + 60)

    text = b"".join(gzip.decompress(path.read_bytes()) for path in rotated(tmp_path)) + live.read_bytes()
    *lines, crash = map(json.loads, text.splitlines())
    assert [(line["number"], line["message"]) for line in lines] == [(n, f'line "{n}"\n') for n in range(3000)]
    assert (crash["level"], crash["time"][-1]) == ("critical", "Z")


def test_logs_rotate_by_age_and_expire_by_age_by_part_and_in_all(tmp_path):
    rotation, now = LogRotation(tmp_path, Retention(job_size=32 * KIB - 1, total_size=50 * KIB)), time.time()

    def write(part, days_ago):
        (live := tmp_path / f"{part}.log").write_bytes(os.urandom(7000))
        os.utime(live, (0, now - days_ago * DAY))
        rotation.sweep(now - days_ago * DAY + DAY)

    def ages():
        rotation.sweep(now)
        return sorted(round((now - path.stat().st_mtime) / DAY) for path in rotated(tmp_path))

    write("nats", 31)
    write("nats", 20)
    assert ages() == [20]
    for days_ago in (15, 14, 13, 12):
        write("monitor", days_ago)
    assert ages() == [12, 13, 14, 20]
    for days_ago in (3, 2):
        write("gateway", days_ago)
    assert ages() == [2, 3, 12, 13, 14]
