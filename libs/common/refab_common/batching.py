"""The short delays on one job's path, which let a burst of jobs share commits, messages and wake-ups.

They are listed in the order in which a job meets them. They add up, so measure a change to one with the benchmarks of
both a lone job and a burst. The worker's launcher imports this module, so it must stay cheap to import.
"""

BURST_GAP_SECONDS = 0.015
"""Commands that follow each other within this time are a burst, such as a loop of submissions."""

PUBLISH_DELAY_SECONDS = 0.03
"""How long a service holds back the events of a burst, because each publish wakes every service.

The delay ends at once when a caller starts to wait for a result. Other events are never held back.
"""

LAUNCHER_REPORT_DELAY_SECONDS = 0.02
"""How long routine reports of a launcher, such as a started job, are collected. The delay applies twice.

A launcher appends its reports to a file, its *journal*, and waits this long before it tells its worker. The worker
waits as long for other launchers before it reads the journals. An urgent report skips both waits.
"""

BUSY_REPORT_INTERVAL_SECONDS = 0.06
"""The least time between two reads of routine reports by a worker. Each read costs a commit in several services.

It must stay well below half of REFAB_QUEUE_HORIZON, or launchers run out of jobs before the scheduler sends more.
"""

BUSY_LAUNCHER_DELAY_SECONDS = BUSY_REPORT_INTERVAL_SECONDS - LAUNCHER_REPORT_DELAY_SECONDS
"""How long a launcher with queued jobs collects its reports. Its worker would not read them any sooner."""

DEFAULT_LINGER_SECONDS = 0.05
"""How long the scheduler keeps an idle allocation for the next job of the same shape. REFAB_LINGER changes it."""
