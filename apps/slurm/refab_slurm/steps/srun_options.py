"""Reads the options of `srun`, and turns them into what its step asks of the job."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from math import ceil
from typing import TypeVar

from refab_common.errors import BadInput
from refab_common.slurm.lists import expand_hosts
from refab_jobfiles.sbatch.values import parse_count, parse_gpus, parse_node_range, split_resources
from refab_slurm.options import OptionParser
from refab_slurm.steps.layout import StepRequest
from refab_slurm.steps.nodes import JobNode

Value = TypeVar("Value")

HELP = """
Usage: srun [OPTIONS...] PROGRAM [ARGUMENTS...]

Runs tasks on the nodes of the current job. Outside a job, it first allocates one, and also takes sbatch's options.

  -n, --ntasks=N            the number of tasks
  -N, --nodes=N[-MOST]      the number of nodes
      --ntasks-per-node=N   the tasks on each node
  -c, --cpus-per-task=N     the CPUs of each task; implies --exact
      --gpus-per-task=N     the GPUs of each task; also -G, --gpus-per-node, --gres, --ntasks-per-gpu, --gpu-bind
  -w, --nodelist=HOSTS      use these nodes; also -x, --exclude and -r, --relative
  -m, --distribution=HOW    number the tasks in blocks (block), or node by node in turn (cyclic)
      --exact, --exclusive  take only the CPUs that the tasks need, so that other steps can run
      --overlap             share CPUs and GPUs with other steps
  -O, --overcommit          allow more tasks than CPUs
  -I, --immediate[=SECONDS] fail if the step cannot start in time
  -i, --input=FILE          all, none, a rank, or a file; in a file's name, %t is the rank
  -o, --output=FILE         the same for standard output, and -e, --error for standard error
      --open-mode=MODE      append to those files, or truncate them
  -l, --label               begin each line with the task's rank
      --pty                 run the first task on a terminal
  -D, --chdir=FOLDER        the tasks' working folder
      --export=LIST         ALL, NONE, or the variables to pass on or set
      --multi-prog          PROGRAM is a file with a command for each rank
  -K, --kill-on-bad-exit    end all tasks when one fails
  -W, --wait=SECONDS        end all tasks this long after the first has ended
  -t, --time=LIMIT          end the step after this time
      --mpi=none            offer the tasks no PMI server
"""
_OF_A_STEP = """
    n|ntasks= N|nodes= ntasks-per-node|tasks-per-node= c|cpus-per-task= G|gpus= gpus-per-node= gpus-per-task= gres=
    tres-per-task= cpus-per-gpu= ntasks-per-gpu= gpu-bind= w|nodelist= x|exclude= m|distribution= exclusive=? D|chdir=
    t|time= J|job-name= I|immediate=? mem= mem-per-cpu= mem-per-gpu= O|overcommit Q|quiet v|verbose
"""
_ONLY_OF_A_STEP = """
    exact overlap external-launcher r|relative= i|input= o|output= e|error= open-mode= l|label pty u|unbuffered export=
    multi-prog K|kill-on-bad-exit=? W|wait= mpi= jobid= E|preserve-env X|disable-status quit-on-interrupt T|threads=
    cpu-bind|cpu_bind= msg-timeout= slurmd-debug= resv-ports=? accel-bind=
"""
_ONLY_OF_A_JOB = """
    A|account= b|begin= M|clusters= comment= C|constraint= contiguous S|core-spec= cores-per-socket= cpu-freq= deadline=
    d|dependency= B|extra-node-info= gpu-freq= gres-flags= hint= H|hold L|licenses= mail-type= mail-user= mem-bind=
    mincpus= network= nice=? k|no-kill=? ntasks-per-core= ntasks-per-socket= s|oversubscribe p|partition= prefer=
    priority= profile= propagate=? q|qos= reboot reservation= signal= sockets-per-node= spread-job switches=
    threads-per-core= time-min= tmp= use-min-nodes wckey=
"""
_REFUSED = """
    bcast=? container= prolog= epilog= task-prolog= task-epilog= het-group= uid= gid= x11=? test-only Z|no-allocate
    F|nodefile= gpus-per-socket=
"""
PARSER = OptionParser(_OF_A_STEP + _ONLY_OF_A_STEP + _ONLY_OF_A_JOB + _REFUSED, HELP)

MPI_DAEMONS = ("orted", "prted", "hydra_pmi_proxy", "hydra_bstrap_proxy")
"""`mpirun` starts one of these on each node, and that starts the ranks. Only newer versions say so with an option."""

_FROM_VARIABLES = {
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
    "SLURM_DISTRIBUTION": "distribution",
    "SLURM_EXACT": "exact",
    "SLURM_OVERLAP": "overlap",
    "SLURM_OVERCOMMIT": "overcommit",
    "SLURM_GPU_BIND": "gpu-bind",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
    "SLURM_LABELIO": "label",
    "SLURM_MPI_TYPE": "mpi",
    "SLURM_OPEN_MODE": "open-mode",
    "SLURM_WAIT": "wait",
    "SLURM_EXPORT_ENV": "export",
    "SRUN_EXPORT_ENV": "export",
}
"""The variables that set an option which the command line leaves out."""


def _long_names(table: str) -> set[str]:
    return {next(name for name in entry.split("=")[0].split("|") if len(name) > 1) for entry in table.split()}


class SrunOptions:
    """The command line of one `srun`, with the defaults that its environment sets."""

    def __init__(self, arguments: list[str], environment: Mapping[str, str]) -> None:
        line = PARSER.parse(arguments, stop_at_first_word=True)
        self.command = line.words
        only_of_a_step = _long_names(_ONLY_OF_A_STEP)
        self.for_new_job = {name: text for name, text in line.options.items() if name not in only_of_a_step}
        """The options with which `srun` asks for a job, if it is not in one."""
        inherited = {option: environment[name] for name, option in _FROM_VARIABLES.items() if environment.get(name)}
        self.given = inherited | line.options
        if self.command and os.path.basename(self.command[0]) in MPI_DAEMONS:
            self.given["external-launcher"] = ""
        if refused := _long_names(_REFUSED) & line.options.keys():
            raise BadInput(f"--{min(refused)} is not supported")
        if ":" in self.command[1:] or self.command[:1] == [":"]:
            raise BadInput("a step of several unlike parts, joined by ':', is not supported; use --multi-prog")
        for name, rest in split_resources(self.given.get("tres-per-task", "")):
            if name not in ("cpu", "gpu"):
                raise BadInput(f"--tres-per-task: a task can ask for cpu and gres/gpu, but not for {name}")
            self.given[f"{name}s-per-task"] = rest

    def __contains__(self, option: str) -> bool:
        return option in self.given

    def get(self, option: str, convert: Callable[[str], Value]) -> Value | None:
        try:
            return convert(self.given[option]) if option in self.given else None
        except BadInput as error:
            raise BadInput(f"--{option}: {error}") from None

    @property
    def is_cyclic(self) -> bool:
        over_nodes = re.split("[:,]", self.given.get("distribution", ""))[0]
        if over_nodes.lower() not in ("", "*", "block", "cyclic", "pack", "nopack"):
            raise BadInput(f"--distribution: {over_nodes} is not supported; use block or cyclic")
        return over_nodes.lower() == "cyclic"


def _positive(text: str) -> int:
    if not (count := parse_count(text)):
        raise BadInput("it must be at least 1")
    return count


def _positions(nodes: Sequence[JobNode], text: str, must_exist: bool) -> list[int]:
    """Returns the positions of the hosts in a list, or in the file that a text with a slash names."""
    if "/" in text:
        with open(text) as file:
            text = re.sub("#.*", "", file.read())
    known = {name: at for at, node in enumerate(nodes) for name in (node.name, node.listed_name)}
    positions = set()
    for host in expand_hosts(text):
        if host in known:
            positions.add(known[host])
        elif must_exist:
            raise BadInput(f"{host} is not one of the job's nodes")
    return sorted(positions)


def _variable(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "")
    return int(text) or None if text.isdecimal() else None


def make_request(options: SrunOptions, environment: Mapping[str, str], nodes: Sequence[JobNode]) -> StepRequest:
    """What the options leave open is taken from the job, so a bare `srun` starts all of the job's tasks."""
    required = options.get("nodelist", lambda text: _positions(nodes, text, must_exist=True)) or []
    excluded = options.get("exclude", lambda text: _positions(nodes, text, must_exist=False)) or []
    first = options.get("relative", parse_count)
    allowed = [at for at in range(first or 0, len(nodes)) if at not in excluded]
    if not set(required) <= set(allowed):
        raise BadInput("--nodelist names a node that --exclude or --relative leaves out")
    node_range = options.get("nodes", parse_node_range)
    least, most = node_range or (len(required or allowed),) * 2
    if least > len(allowed) or not allowed:
        raise BadInput(f"Only allocated {len(allowed)} nodes asked for {least}")
    most = min(most, len(allowed))

    per_node = options.get("ntasks-per-node", _positive)
    if not (tasks := options.get("ntasks", _positive)):
        tasks = most * per_node if per_node else _default_task_count(environment, nodes, most)
    least, most = min(least, tasks), min(most, tasks)
    if len(required) > most:  # The step may use any of the listed nodes.
        allowed, required = required, []
    elif first is not None:
        required = allowed[:least]

    request = StepRequest(tasks, least, most, allowed, required, per_node)
    request = _with_gpus(request, options, nodes[0])
    cpus_per_task = options.get("cpus-per-task", _positive)
    if cpus_per_gpu := options.get("cpus-per-gpu", _positive):
        gpus = request.gpus_per_task or (request.gpus_per_node or nodes[0].gpus) / ceil(tasks / least)
        cpus_per_task = max(1, int(cpus_per_gpu * gpus))
    inherited = nodes[0].cpus_per_task or 1
    fits_inherited = ceil(tasks / most) * inherited <= max(node.cpus for node in nodes)
    return request._replace(
        cpus_per_task=cpus_per_task or (inherited if fits_inherited else 1),
        is_exact=bool(cpus_per_task) or "exact" in options or "exclusive" in options,
        # A step inside a task would otherwise wait for ever for the CPUs of that task's own step.
        overlaps="overlap" in options or "external-launcher" in options or "REFAB_STEP_ID" in environment,
        overcommits="overcommit" in options,
    )


def _default_task_count(environment: Mapping[str, str], nodes: Sequence[JobNode], node_count: int) -> int:
    """The job's number of tasks. A step on fewer nodes has fewer if the job has a number for each node."""
    in_job = sum(node.tasks for node in nodes)
    per_node = _variable(environment, "SLURM_NTASKS_PER_NODE") or (1 if in_job == len(nodes) else None)
    if per_node and node_count < len(nodes):
        return per_node * node_count
    return _variable(environment, "SLURM_NTASKS") or in_job


def _with_gpus(request: StepRequest, options: SrunOptions, job: JobNode) -> StepRequest:
    def count(text: str) -> int:
        return parse_gpus(text)[1]

    def gpus_in_gres(text: str) -> int:
        return sum(count(rest or "1") for name, rest in split_resources(text) if name == "gpu")

    total = options.get("gpus", count)
    share_of_total = total and ceil(total / request.least_nodes)
    choices = (options.get("gres", gpus_in_gres), options.get("gpus-per-node", count), share_of_total)
    per_node = next((choice for choice in choices if choice is not None), None)
    per_task = options.get("gpus-per-task", count)
    tasks_per_gpu = options.get("ntasks-per-gpu", _positive)
    if per_task == 0:
        return request._replace(gpus_per_node=0)
    if per_node is None and not (per_task or tasks_per_gpu):
        per_task, tasks_per_gpu = job.gpus_per_task, job.tasks_per_gpu
        on_node = ceil(request.tasks / request.most_nodes)
        # The job's options do not apply to a launcher such as `mpirun`, whose one task starts all the others.
        if "external-launcher" in options or on_node * (per_task or 0) > job.gpus:
            per_task = tasks_per_gpu = None
    return request._replace(gpus_per_node=per_node, gpus_per_task=per_task, tasks_per_gpu=tasks_per_gpu)
