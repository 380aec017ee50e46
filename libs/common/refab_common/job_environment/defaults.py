"""Gives a job default thread counts, and tells the values that Refab has chosen from those that the user has set."""

from collections.abc import Mapping

FOLLOW_OPENMP = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
"""These libraries obey OMP_NUM_THREADS only while their own variable is unset, so their default is its value."""
THREAD_VARIABLES = (
    *FOLLOW_OPENMP,
    "CUBACORES",
    "GOMAXPROCS",
    "JULIA_NUM_THREADS",
    "PYTHON_CPU_COUNT",
    "RAYON_NUM_THREADS",
    "ROOT_MAX_THREADS",
    "TF_LOOP_PARALLEL_ITERATIONS",
    "TF_NUM_THREADS",
)

THREAD_DEFAULTS = "REFAB_THREAD_DEFAULTS"
"""In a job, lists the thread counts that Refab has set, as `NAME=VALUE` with spaces between them."""
JOB_TMPDIR = "REFAB_TMPDIR"
"""In a job, the temporary folder that Refab has made for it."""
SUBMITTER_TMPDIR = "REFAB_SUBMITTER_TMPDIR"
"""In a stored environment, the TMPDIR that was merely inherited. Any other value was set for the job on purpose."""


def thread_defaults(variables: Mapping[str, str], cpus: float) -> dict[str, str]:
    """Returns the variables to add to a job or a task that has these already."""
    count = str(max(1, int(cpus)))
    defaults = dict.fromkeys(THREAD_VARIABLES, count)
    openmp = variables.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # A list is for nested regions.
    if openmp.isdecimal():
        defaults |= dict.fromkeys(FOLLOW_OPENMP, openmp)
    added = {name: value for name, value in defaults.items() if name not in variables}
    return added | {THREAD_DEFAULTS: " ".join(f"{name}={value}" for name, value in added.items())}


def without_thread_defaults(variables: Mapping[str, str]) -> dict[str, str]:
    """Removes the thread counts that Refab has set for the enclosing job, unless that job has changed them."""
    remaining = dict(variables)
    for entry in remaining.pop(THREAD_DEFAULTS, "").split():
        name, _, value = entry.partition("=")
        if remaining.get(name) == value:
            del remaining[name]
    return remaining


def without_job_defaults(variables: Mapping[str, str]) -> dict[str, str]:
    """Also removes the enclosing job's temporary folder, which may be gone when a job that it submits starts."""
    remaining = without_thread_defaults(variables)
    if (folder := remaining.pop(JOB_TMPDIR, None)) and remaining.get("TMPDIR", "").startswith(folder):
        del remaining["TMPDIR"]
    return remaining
