"""Runs the jobs that call a Python function, each in a fork of an interpreter that stays warm between them.

The launcher and the interpreter talk over a socket that keeps messages apart. The launcher's first message is the
source of `interpreter_program`. Each later one asks for a call: it is a JSON object, with the descriptors of the call's
stdin, stdout, stderr, result and files attached. The interpreter answers with JSON lists:

| Answer | Meaning |
| --- | --- |
| forked PID | The call runs in this child of the interpreter. |
| ended STATUS CPU_SECONDS PEAK_KIB FAULTS | That child has ended with this wait status. |

An interpreter that cannot fork safely gives no answer. It runs the call itself, and exits like any other job.
"""
