"""The small process that starts jobs, one after another, and outlives a restart of its worker.

It imports no library but the standard one: it starts quickly, and a job's measured size begins at its parent's.

The worker sends it orders, as lines of JSON. It answers only in its journal, and then nudges the worker to read it.

    serve JOURNAL SOCKET SPOOL VARIABLES [CGROUP...] [DEVICE_SOCKET...]
                                                  cgroup FOLDER
    run PROGRAM [[TICKET, JOB, ATTEMPT]...]       intent TICKET JOB ATTEMPT PROFILE, started TICKET TIME PID,
                                                  output, usage TICKET TIME PEAK USAGE, children TIME [PID...],
                                                  suspended TICKET RESOURCE PEAK, exited TICKET TIME OUTCOME ...
    resume TICKET RESOURCE
    pace SECONDS UNTIL
    recall [TICKET...] STOP GRACE                 returned [TICKET...]
    type TICKET OFFSET HEX SIZE                   (nothing: keys are never stored)
    end                                           ended
"""
