"""The launcher: a small process that starts one allocation's jobs, one after another, and outlives its worker.

It imports only the standard library and a few light modules of Refab. That makes it start quickly, and it keeps the
launcher small, which matters because the memory that is measured for a job begins at that of its parent.

The worker sends it *orders* over a socket, each a JSON list on one line. The launcher answers by appending such lines
to its *journal*, a file that a restarted worker can read again, and then sends one of the `signs`. A new worker adopts
the launchers of an older release, so neither format may change.

| Order | Meaning |
| --- | --- |
| serve JOURNAL SOCKET SPOOL VARIABLES CGROUPS DEVICE_SOCKETS | Begin to work for an allocation. |
| run PROGRAM [[TICKET, JOB, ATTEMPT]...] | Queue these jobs. |
| recall TICKETS STOP GRACE [WARNING] | Return those that have not started. With STOP, also stop the running one. |
| signal TICKET NAME TARGET | Signal the job's processes that TARGET names. [TICKET, STEP] chooses one step's tasks. |
| resume TICKET RESOURCE | Continue a job that was suspended for overusing the resource. |
| time_limit TICKET SECONDS | Give the job another time limit, which counts from its start. Null is no limit. |
| type TICKET OFFSET HEX SIZE | Type keys into the job's terminal, and resize it. Keys are never stored. |
| exec TICKET REQUEST | Run a further command inside the job, as `exec_commands` describes. It is never stored. |
| gpu TICKET SAMPLES WARNING TIMEOUT | Take these samples of the job's GPUs, and the limits on idle time. |
| pace SECONDS UNTIL | Until that time, leave at least so many seconds between usage samples. |
| end | Interrupt the running job, drop the queue, and become idle. |

| Journal entry | Meaning |
| --- | --- |
| cgroup FOLDER | The launcher and its jobs are in this memory cgroup. |
| intent TICKET JOB ATTEMPT PROFILE | The job is about to start. If the launcher dies now, the job may have run. |
| started TICKET TIME PID | The job has started. |
| output | The job has written its first output to the spool. |
| usage TICKET TIME PEAK USAGE | A sample of the job's usage. |
| children TIME PIDS | The launcher's children, by which a worker finds them if the launcher dies. |
| suspended TICKET RESOURCE PEAK | The job was suspended for overusing the resource. |
| result TICKET [HEX] | The job is a Python call with this result. Without HEX, it is in the runner's results folder. |
| exited TICKET TIME OUTCOME ... | No process of the job remains. `domain.notices.Exit` names the fields. |
| returned TICKETS | These jobs have not started, and never will here. |
| ended | The launcher has finished with this allocation. |
"""
