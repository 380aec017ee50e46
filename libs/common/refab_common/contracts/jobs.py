"""Describes a job as it is submitted, and the attempts and states that follow."""

import hashlib
import math
import re
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_core import to_json

from refab_common.contracts.base import Amount, Digest, Model, Reason, Text, Time, UserModel
from refab_common.contracts.files import STDIN, Input, PathText, StagingSpec
from refab_common.contracts.matching import Selectors, Tolerations
from refab_common.contracts.resources import Device, FunctionCounts, Image
from refab_common.contracts.sensitive import Sensitive
from refab_common.contracts.streams import Streams, checked_pattern, literal
from refab_common.contracts.usage import Overuse, Usage
from refab_common.errors import BadInput
from refab_common.indexes import Indexes
from refab_common.job_options.declaration import not_an_option, option
from refab_common.job_options.value_types import (
    ATTACHMENTS,
    DURATION,
    FLAG,
    FUNCTIONS,
    INDEX_RANGE,
    INTEGER,
    NUMBER,
    PATH,
    SIZE,
    TEXT,
    WORDS,
    ValueType,
)
from refab_common.limits import check_count
from refab_common.units import MIB

MAX_COMMAND_BYTES = 128 * 1024
MOST_KINDS = 256

State = Literal["pending", "running", "held", "succeeded", "failed", "cancelled"]
Stream = Literal["stdout", "stderr"]
Outcome = Literal[
    "exited",
    "time-limit",
    "memory-limit",
    "idle",
    "stopped",
    "cannot-start",
    "cannot-write",
    "no-unix-user",
    "missing-folder",
    "missing-input",
    "missing-output",
    "undelivered",
    "over-disk",
    "checkpointed",
    "interrupted",
    "lost",
    "evicted",
]
"""How an attempt ended. A cancel gives `stopped`, a leaving worker `interrupted`, and the scheduler `evicted`."""


def job_id(submission: int, index: int | None) -> str:
    return str(submission) if index is None else f"{submission}.{index}"


def parse_job_id(text: str) -> tuple[int, int | None]:
    """Splits an id such as `42.7` into the submission's number and the index, which is None outside an array."""
    match = re.fullmatch(r"([0-9]{1,18})(?:\.([0-9]{1,10}))?", text)
    if not match:
        raise BadInput(f"{text!r} is not a job id; ids look like 42, or 42.7 for a job of an array")
    return int(match[1]), None if match[2] is None else int(match[2])


def _array(text: str) -> str:
    ranges, is_throttled, throttle = text.partition("%")
    if is_throttled and not re.fullmatch(r"\s*[0-9]{1,9}\s*", throttle):
        raise BadInput(f"{text!r} is not an array with a throttle; write it like 1-100%5, for five at once")
    return str(Indexes.parse(ranges)) + (f"%{int(throttle)}" if int(throttle or 0) else "")


def _conditions(given: object) -> object:
    conditions = []
    for text in map(str, given if isinstance(given, list | tuple) else [given]):
        wanted, _, job = text.strip().lower().rpartition(":")
        if wanted not in ("", "ok", "failed", "any"):
            raise BadInput(f"{text!r} is not a job to wait for; write 42, or failed:42 or any:42 for another ending")
        conditions.append(f"{wanted or 'ok'}:{job_id(*parse_job_id(job))}")
    return tuple(dict.fromkeys(conditions))


class Resources(UserModel):
    """The part of a job's spec that says which resources it needs."""

    cpus: Amount = option(NUMBER, "Ask for this many CPUs for each job. Fractions are allowed.", default=1)
    memory_bytes: int = option(
        SIZE,
        "Ask for this much memory, such as 512M or 2G. With auto, past runs decide.",
        keyword="memory",
        default=128 * MIB,
        gt=0,
        le=2**60,
    )
    gpus: Amount = option(NUMBER, "Ask for this many whole GPUs, or for a fraction of one.", default=0)
    gpu_model: Text | None = option(
        TEXT,
        "Use only GPUs with this text in their model's name, such as A100.",
        default=None,
        min_length=1,
        max_length=128,
    )
    """A part of the model's name, in any letter case; or several, joined by `|`."""
    functions: FunctionCounts = option(
        FUNCTIONS, "Ask for instances of an FPGA function.", keyword="function", default_factory=dict
    )
    device_type: Text | None = option(
        TEXT, "Ask for a whole FPGA region of this type, as it is.", "TYPE", default=None, min_length=1, max_length=256
    )
    image: Image | None = not_an_option("The gateway fills it in from the option `image`.", default=None)
    """Asks for a whole region that holds this image."""
    local: bool = option(FLAG, "Run a light job at once on the submit side, however busy that is.", default=False)

    @property
    def wants_whole_region(self) -> bool:
        return bool(self.image or self.device_type)

    def can_use_region_of(self, device: Device) -> bool:
        """Whether the device is of the kind that this request for a whole region names."""
        return device.accepts(self.image) if self.image else device.type == self.device_type

    @model_validator(mode="after")
    def _can_be_carved(self) -> Self:
        if not self.cpus:
            raise BadInput("cpus must be above 0")
        if self.gpus > 1 and self.gpus % 1:
            raise BadInput(f"gpus is a whole number, or a fraction below 1, not {self.gpus}")
        if self.gpu_model and not self.gpus:
            raise BadInput("a GPU model needs a number of GPUs too")
        if self.functions and self.wants_whole_region:
            raise BadInput("ask for functions, or for a whole region by image or device type, but not both")
        if self.image and self.device_type not in (None, self.image.type):
            if self.image.interface_uuid:  # It may well fit that type, so the message must not deny it.
                raise BadInput(f"the image {self.image.name} chooses its cards by interface; leave out the device type")
            raise BadInput(f"the image {self.image.name} fits {self.image.type}, not {self.device_type}")
        return self


class Constraints(UserModel):
    """The part of a job's spec that says where it may run and where it would rather run."""

    require: Selectors = option(
        WORDS, "Use only nodes that match, such as avx512, !spot, zone=a,b or glibc>=2.28.", "SELECTOR", default=()
    )
    prefer: Selectors = option(WORDS, "Use nodes that match if they have room.", "SELECTOR", default=())
    tolerate: Tolerations = option(
        WORDS, "Allow nodes with this taint, for good or for the given time.", "KEY[=VALUE][:DURATION]", default=()
    )
    attach: FunctionCounts = option(
        ATTACHMENTS,
        "Name a resource to attach, such as a volume. Nodes with fewer are preferred.",
        default_factory=dict,
    )
    spread: bool = option(FLAG, "Prefer the nodes that run the fewest jobs like this one.", default=False)
    gang: int | None = option(INTEGER, "Run N jobs that start together or not at all.", default=None, ge=1, le=1024)
    """This many members start together or not at all. They are an array, indexed by rank."""


class Terminal(UserModel):
    """The job runs on a pseudo-terminal, and all that it prints there is its stdout."""

    rows: int = Field(default=24, ge=1, le=10_000)
    columns: int = Field(default=80, ge=1, le=10_000)
    idle_timeout: float = Field(default=1800, gt=0, le=10**9)
    """Seconds without input or output after which the job is ended."""


class JobSpec(StagingSpec, Streams, Overuse, Constraints, Resources):
    """A job or an array, as its submitter describes it."""

    command: Annotated[
        tuple[Text, ...],
        Sensitive.COMMAND,
        not_an_option("The program and its arguments, which are given by position.", min_length=1),
    ]
    folder: Annotated[
        Text,
        Sensitive.WORDS,
        option(
            PATH,
            "Run the job in this folder.",
            default_text="your folder",
            not_in=("command",),
            pattern="^/",
            max_length=4096,
        ),
    ]
    name: Annotated[Text | None, Sensitive.WORDS] = option(
        TEXT,
        "Show the job under this name in lists.",
        default_text="the program",
        not_in=("node",),
        default=None,
        max_length=256,
    )
    array: Annotated[str, AfterValidator(_array)] | None = option(
        INDEX_RANGE,
        "Run a job for each index, such as 1-100, 1,3,7 or 0-99:5. Add %4 to run four at a time.",
        default=None,
    )
    """With `%5` at its end, at most five of its jobs are queued or running at once."""
    time_limit: float | None = option(
        DURATION, "End an attempt after this long, such as 90s or 1h30m.", keyword="time", default=None, gt=0, le=10**9
    )
    """Seconds for each attempt."""
    estimate: float | None = option(
        DURATION, "Tell the scheduler how long the job should run. This is not a limit.", default=None, ge=0, le=10**9
    )
    """Seconds that it is expected to run. This guides decisions, and never ends a job."""
    retries: int = option(INTEGER, "Try a failed job again up to N times.", default=0, ge=0, le=1000)
    priority: int = option(
        INTEGER, "Set the job's priority. A higher number goes first.", default=0, ge=-(10**9), le=10**9
    )
    rerun: bool = option(FLAG, "Hold the job if its node is lost, and do not run it again.", default=True)
    """Whether the job may run again when nobody knows how far an attempt got."""
    hold: bool = option(
        FLAG, "Keep the job held until `refab release`.", not_in=("command",), own_flag="submit --hold", default=False
    )
    terminal: Terminal | None = option(
        ValueType(),
        "Run the job on a terminal.",
        not_in=("command", "yaml", "node"),
        own_flag="run --pty",
        default=None,
    )
    after: Annotated[tuple[str, ...], BeforeValidator(_conditions), Field(max_length=1000)] = option(
        WORDS,
        "Start only after this job has succeeded, or ended as the prefix says.",
        "[failed:|any:]ID",
        not_in=("node",),
        default=(),
    )
    """Jobs that must first end, and how: `ok:42`, `failed:42` or `any:42`. If one ends otherwise, it is cancelled."""
    variables: Annotated[dict[Annotated[Text, Field(pattern="^[^=]+$")], Text], Sensitive.VARIABLES] = not_an_option(
        "The readers of HTCondor and Slurm files set it.", default_factory=dict
    )
    """These are set on top of the job's environment. They appear in events, so they are not for secrets."""
    templated: bool = not_an_option("The readers of HTCondor and Slurm files set it.", default=False)
    """The command's words and the values of `variables` have placeholders, as `stdout` has."""
    image_path: Annotated[PathText | None, Sensitive.WORDS] = not_an_option(
        "The gateway fills it in from the option `image`.", default=None
    )
    """An image file that the submit side reads when the job becomes ready, so that an earlier job can write it.

    A relative path starts at `folder`. Once the file has been read, `image` describes it.
    """

    @property
    def awaits_image(self) -> bool:
        """Whether its image file has yet to be read."""
        return self.image_path is not None and self.image is None

    @property
    def indexes(self) -> str | None:
        """The indexes of an array's jobs, or the ranks of a gang's members. None for a single job."""
        return f"0-{self.gang - 1}" if self.gang else self.array and self.array.partition("%")[0]

    @property
    def throttle(self) -> int | None:
        return int(self.array.partition("%")[2]) if self.array and "%" in self.array else None

    def filled(self, job: str, attempt: int, node: str) -> Self:
        """Returns the spec with the placeholders in its command and variables filled in for one attempt."""
        if not self.templated:
            return self
        submission, index = parse_job_id(job)
        known = {"job": job, "attempt": attempt, "node": node, "submission": submission, "index": index or 0}
        command = tuple(word.format_map(known) for word in self.command)
        variables = {name: value.format_map(known) for name, value in self.variables.items()}
        return self.model_copy(update={"command": command, "variables": variables, "templated": False})

    @property
    def program_file(self) -> Input | None:
        """The program as an input, if it has to be copied into the sandbox."""
        path = self.command[0]
        is_own = "/" in path and (not path.startswith("/") or path.startswith(self.folder.rstrip("/") + "/"))
        if not (self.has_sandbox and (is_own if self.send_program is None else self.send_program)):
            return None
        pattern = path if self.templated else literal(path)
        return Input(source=pattern, target=pattern.rpartition("/")[2] or ".")

    @property
    def all_inputs(self) -> list[Input]:
        """The inputs, plus the program, stdin and the container's image if they are copied into the sandbox."""
        stdin = self.stdin if self.has_sandbox and self.stdin != "/dev/null" else None
        extra = (self.program_file, Input(source=stdin, target=STDIN) if stdin else None)
        return [*self.inputs, *filter(None, (*extra, self.image_file))]

    @property
    def unstored_inputs(self) -> list[Input]:
        return [one for one in self.all_inputs if not (one.is_fixed and self.stored_inputs)]

    @property
    def uses_submit_side(self) -> bool:
        delivers = self.deliver and (self.outputs or self.new_files != "none")
        has_streams = self.has_sandbox and (self.stdout or self.stderr)
        return bool(self.local or self.credentials or delivers or has_streams or self.unstored_inputs)

    @model_validator(mode="after")
    def _can_be_started(self) -> Self:
        if not self.command[0]:
            raise BadInput("the command's first word, the program, is empty")
        check_count("kinds of function and attachment", len(self.functions) + len(self.attach), MOST_KINDS, "use fewer")
        if self.gang and self.array:
            raise BadInput("a gang's members are numbered by rank, so it cannot be an array too")
        if self.terminal and (self.array or self.gang or self.retries or self.rerun):
            raise BadInput("a job on a terminal is a single one, with no retry and no rerun")
        if self.terminal and (self.stdin or self.stderr):
            raise BadInput("a job on a terminal has no stdin or stderr apart from it")
        if self.local and (self.gang or self.gpus or self.functions or self.wants_whole_region or self.image_path):
            raise BadInput("a local job is a light one, with no gang, GPU or FPGA")
        if self.functions and self.image_path:
            raise BadInput("ask for functions, or for a whole region with an image, but not both")
        if self.terminal and (self.on_cpu_overuse != "warn" or self.on_memory_overuse not in ("warn", "kill")):
            raise BadInput("a job on a terminal cannot be paused or run again; for overuse choose warn, or kill")
        if self.on_memory_overuse == "retry" and not self.rerun:
            raise BadInput("on memory overuse it cannot retry, since it may not be rerun; choose hold")
        for pattern in (*self.command, *self.variables.values()) if self.templated else ():
            checked_pattern(pattern)
        if len(to_json((self.command, self.variables))) > MAX_COMMAND_BYTES:
            raise BadInput(f"the command is over {MAX_COMMAND_BYTES // 1024} KiB; put it in a script")
        return self


class Shape(Constraints, Resources):
    """Everything about a job that placement looks at. Jobs of one shape share a queue, and are judged only once."""

    model_config = Model.model_config | {"extra": "ignore"}

    owner: Annotated[str, Sensitive.USER]
    namespace: str
    priority: int = 0
    rerun: bool = True
    time_limit: float | None = None
    estimate: float | None = None
    """It is rounded to one of four steps in each doubling, so that jobs which differ a little share a queue."""
    disk_bytes: int | None = None
    is_staged: bool = False
    uses_submit_side: bool = False
    tool: str | None = None
    """The selector for the nodes that can provide the job's conda environment or container."""

    @staticmethod
    def of(spec: JobSpec, owner: str, namespace: str) -> "Shape":
        fields = {name: spec.__dict__[name] for name in _SHAPING}
        fields["functions"] = tuple(sorted(spec.functions.items()))
        fields["attach"] = tuple(sorted(spec.attach.items()))
        fields["estimate"] = spec.estimate and round(2 ** (round(4 * math.log2(spec.estimate)) / 4), 3)
        if spec.is_staged or spec.local:
            fields |= {"is_staged": spec.is_staged, "uses_submit_side": spec.uses_submit_side, "tool": spec.tool}
        make = _shape.__wrapped__ if spec.image else _shape  # An image cannot be hashed.
        return make(**fields, owner=owner, namespace=namespace)

    @property
    def duration(self) -> float | None:
        """For how many seconds the submitter expects a job to run."""
        return self.time_limit if self.estimate is None else min(self.estimate, self.time_limit or self.estimate)

    @property
    def longest(self) -> float:
        """How many seconds of wall time a worker must have left to be given such a job."""
        return self.time_limit or self.estimate or 0.0

    @cached_property
    def id(self) -> str:
        # Defaults are left out so that a new field does not rename the shapes that are stored.
        return hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:12]


_SHAPING = tuple(name for name in Shape.model_fields if name in JobSpec.model_fields)
"""The fields that a shape takes from a job's spec."""


@lru_cache(1024)
def _shape(functions: tuple[tuple[str, int], ...], attach: tuple[tuple[str, int], ...], **fields: Any) -> Shape:
    """This is cached because most submissions repeat a recent shape, and a shape's id is slow to compute."""
    return Shape(functions=dict(functions), attach=dict(attach), **fields)


class Run(Model):
    """Identifies one attempt of a job as it is assigned to a worker."""

    ticket: int
    """A number that is new for every assignment, so that a report about an earlier assignment can be recognised."""
    job: str
    attempt: int


class Program(Model):
    """What a worker needs to run the jobs of one submission."""

    command: Annotated[tuple[str, ...], Sensitive.COMMAND]
    folder: Annotated[str, Sensitive.WORDS]
    environment: Annotated[Digest | None, Sensitive.OMITTED] = None
    time_limit: float | None = None
    terminal: Terminal | None = None
    variables: Annotated[dict[str, str], Sensitive.VARIABLES] = Field(default_factory=dict)
    """These are set on top of the environment. A member of a gang learns its rank and its peers from them."""
    streams: Streams | None = None
    """Set only if the job's streams name a file."""
    staged: JobSpec | None = None
    """The whole spec, if the job has files or software to prepare. Such a job is assigned on its own."""
    checkpoint: Digest | None = None
    stop_signal: int | None = None
    """The signal that stops the job, if it is not SIGTERM."""
    overuse: Overuse | None = None
    """Set only if the job's handling of overuse is not the default."""
    profile: Annotated[str, Sensitive.USER_AND_WORDS] = ""
    unix_user: Annotated[str | None, Sensitive.OMITTED] = None


class Attempt(Model):
    """One try at running a job, as users see it."""

    number: int
    node: str
    started_at: Time | None = None
    ended_at: Time | None = None
    outcome: Outcome | None = None
    exit_code: int | None = None
    """If a signal ended the process, this is 128 plus the signal's number."""
    requested_memory_bytes: int | None = None
    """The memory that the attempt asked for. It is more than the spec's after an overuse."""
    peak_memory_bytes: int | None = None
    rounded_peak_bytes: int | None = None
    """The peak, rounded up. After an overuse, the next attempt asks for at least this much."""
    usage: Usage | None = None
    stdout_bytes: int | None = None
    stderr_bytes: int | None = None
    reason: Reason | None = None
    """Why the attempt was evicted."""
    outputs: Digest | None = None
    checkpoint: Digest | None = None
    """This and `outputs` are listings in the file store."""


class Job(Model):
    """A job as users see it. It can also stand for a whole array or workflow."""

    id: str
    name: str
    owner: str
    unix_user: str | None = None
    """The Unix user as whom a root worker runs the job. Its owner was mapped to that user at submit time."""
    namespace: str = "default"
    submitted_at: Time
    state: State
    reason: Reason | None
    exit_code: int | None
    peak_memory_bytes: int | None
    attempts: tuple[Attempt, ...]
    spec: JobSpec
    counts: dict[State, int] | None = None
    """If this stands for a whole array or workflow, the number of its jobs in each state."""
    workflow: str | None = None
    """The id of the workflow that this job belongs to or stands for."""
    warnings: tuple[str, ...] = ()
    """What the job's last attempt used beyond its request."""

    @model_validator(mode="after")
    def _says_why_it_waits(self) -> Self:
        if self.state in ("pending", "held") and self.reason is None:
            raise ValueError(f"a {self.state} job needs a reason")
        return self
