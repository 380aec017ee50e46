from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.workflows import Task
from refab_common.errors import BadInput
from refab_common.text_files.yaml_file import YamlFile
from refab_common.units import GIB
from refab_jobfiles.yaml_job import JobKeys, make_task

FULL = """\
command: [python, train.py, 010, 1.10, no, null]
name: Café
cpus: 0.5
memory: 2G
gpus: 1
gpu_model: 4090
estimate: 20m
function: [gzip, "Sha256:2"]
array: 1-10
time: 1:30:00
retries: 010
priority: -5
env: {Zone: no, VERSION: 1.10, EMPTY: }
hold: yes
rerun: false
folder: runs
export: None
"""
EXPECTED = Task(
    spec=JobSpec(
        command=("python", "train.py", "010", "1.10", "no", "null"),
        name="Café",
        cpus=0.5,
        memory_bytes=2 * GIB,
        gpus=1,
        gpu_model="4090",
        estimate=1200,
        functions={"gzip": 1, "Sha256": 2},
        array="1-10",
        time_limit=5400,
        retries=10,
        priority=-5,
        hold=True,
        rerun=False,
        folder="/home/ada/runs",
    ),
    env={"Zone": "no", "VERSION": "1.10", "EMPTY": ""},
    export="none",
)
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(20))


@pytest.fixture(scope="module")
def path(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("jobs") / "job.yaml"


def read_job(path: Path, folder: Path) -> Task:
    file = YamlFile(path)
    return make_task(file, file.read(JobKeys), folder)


def read(path: Path, text: str | bytes) -> Task:
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return read_job(path, Path("/home/ada"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_values_keep_their_text_however_the_file_was_saved(path: Path, encoding: str, newline: str) -> None:
    assert read(path, FULL.replace("\n", newline).encode(encoding)) == EXPECTED


def test_the_case_of_keys_and_document_markers_change_nothing(path: Path) -> None:
    lines = [line.partition(":") for line in FULL.splitlines(keepends=True)]
    assert read(path, "---\n" + "".join(key.upper() + colon + rest for key, colon, rest in lines) + "---\n") == EXPECTED


def test_a_string_runs_in_a_shell_and_blank_keys_take_their_defaults(path: Path) -> None:
    spec = JobSpec(command=("/bin/sh", "-c", "ls | wc\n"), folder="/home/ada")
    assert read(path, "command: |\r\n  ls | wc\r\nmemory:\r\nenv: null") == Task(spec=spec, env={}, export="all")


@pytest.mark.parametrize("text", ["gzip:2", "[gzip, gzip]", "[gzip:2]", "{gzip: 2}", "\n  - gzip: 2"])
def test_ways_to_ask_for_functions(path: Path, text: str) -> None:
    assert read(path, f"command: ls\nfunction: {text}").spec.functions == {"gzip": 2}


def test_a_whole_region_is_asked_for_by_image_or_type(path: Path) -> None:
    job = read(path, "command: ls\nimage: build/top.bin\ndevice_type: 010")
    assert (job.image, job.spec.device_type) == ("build/top.bin", "010")


@pytest.mark.parametrize(
    ("text", "selectors"),
    [
        ("zone=a,b", ("zone=a,b",)),
        ('["zone=a,b"]', ("zone=a,b",)),
        ("[zone=a, b]", ("b", "zone=a")),
        ("[ssd,zone=a,glibc>=2]", ("glibc>=2", "ssd", "zone=a")),
    ],
)
def test_ways_to_write_selectors(path: Path, text: str, selectors: tuple[str, ...]) -> None:
    assert read(path, f"command: ls\nrequire: {text}").spec.require == selectors


def test_variables_can_be_written_as_on_the_command_line(path: Path) -> None:
    assert read(path, "command: ls\nenv: [A=1, B=x=y]").env == {"A": "1", "B": "x=y"}


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("", "1: the file is empty"),
        ("# soon\n", "1: the file is empty"),
        ("- ls", "1: expected `key: value` lines"),
        ("name: x", "1: command: is missing; add it"),
        ("name: x\ncommand: []", "2: command: must not be empty"),
        ("name: x\ncommand: ['']", "2: the command's first word"),
        ("command:\n - echo\n - a: b", "3: command[1]: must be text"),
        ('command:\n - echo\n - "\\0"', "3: command[1]: '\\x00' holds a NUL"),
        ("command: ls\nmemroy: 1G", "2: unknown key 'memroy'; did you mean 'memory'?"),
        ("command: ls\nzzz: 1", "2: unknown key 'zzz'; use one of: command, name"),
        ("command: ls\nCommand: ps", "2: the key 'command' is already on line 1"),
        ("command: ls\nmemory: lots", "2: memory: 'lots' is not a size"),
        ("command: ls\nmemory: 0", "2: memory: must be greater than 0"),
        ("command: ls\ncpus: two", "2: cpus: must be a number, not 'two'"),
        ("command: ls\ncpus: nan", "2: cpus: must be at least 0"),
        ("command: ls\ncpus: 0", "2: cpus must be above 0"),
        ("command: ls\ngpus: 1.5", "2: gpus is a whole number"),
        ("command: ls\ngpu_model: A100", "2: a GPU model needs a number of GPUs"),
        ("command: ls\nimage: a\nfunction: b", "2: image: ask for functions, or"),
        ("command: ls\nfunction: b\ndevice_type: a", "2: ask for functions, or"),
        ("command: ls\ndevice-type: a", "2: unknown key 'device-type'; did you mean 'device_type'?"),
        ("command: ls\nrequire: [ssd, zone=a,b]", "2: require: zone=a,b could be one selector or two"),
        ("command: ls\nprefer: zone~a", "2: prefer: 'zone~a' is not a selector"),
        ("command: ls\nattach: volume:x", "2: attach: 'volume:x' is not an attachment"),
        ("command: ls\nnamespace: a b", "2: namespace: 'a b' is not a name"),
        ("command: ls\ngang: 2\narray: 1-2", "2: a gang's members are numbered by rank"),
        ("command: ls\nterminal: {}", "2: unknown key 'terminal'"),
        ("command: ls\ntime: 1:30", "2: time: '1:30' is not a duration"),
        ("command: ls\narray: 9-1", "2: array: array range '9-1' must count upwards"),
        ("command: ls\nhold: maybe", "2: hold: must be true or false, not 'maybe'"),
        ("command: ls\nexport: some", "2: export: must be 'all' or 'none', not 'some'"),
        ("command: ls\nfunction: gzip:0", "2: function: function gzip: must be at least 1"),
        ("command: ls\nenv: [PATH]", "2: env: 'PATH' is not a variable"),
        ("command: ls\nenv:\n  A=B: c", "3: env.A=B: 'A=B' cannot name a variable"),
        ("command: ls\nenv:\n\tA: b", "3: YAML does not allow a tab here"),
        ("name: x\ncpus:\xa01\ncommand: ls", "2: this line has a non-breaking space"),
        ("name: x\ncommand: echo a: b", "2: broken YAML (mapping values are not allowed here)"),
        ("name: x\ncommand: 'ls\ncpus: 1\n", "2: broken YAML (while scanning a quoted scalar"),
        ("name: x\ncpus 1\ncommand: ls\n", "2: broken YAML (while scanning a simple key"),
        ("name: x\ncommand: {{ cmd }}", "2: a key must be text"),
        ("name: x\ncommand: !grep x", "2: the tag !grep means nothing here"),
        ('name: x\ncommand: "\\UFFFFFFFF"', "2: this escape is not a character"),
        ("command: ls\n---\ncommand: ps", "3: a second YAML document"),
        ("command: ls\nname: \x1b", "2: the control character U+001B"),
        (b"command: ls\nname: caf\xe9", "2: this is not UTF-8 text"),
        (b"\x7fELF\x02\x01\x01\0\0\0", "1: this is binary data"),
        pytest.param(BOMB, "7: aliases expand this to a huge size", id="bomb"),
        ("command: &loop [*loop]", "1: an alias is inside its own anchor"),
        pytest.param("command:\n" + "- " * 5000, "2: values nest too deeply", id="deep"),
    ],
)
def test_errors_name_line_and_cause(path: Path, text: str | bytes, start: str) -> None:
    with pytest.raises(BadInput) as raised:
        read(path, text)
    assert str(raised.value).startswith(f"{path}:{start}")


def test_what_is_not_a_file_is_refused(tmp_path: Path) -> None:
    with pytest.raises(BadInput, match="is a folder"):
        read_job(tmp_path, tmp_path)
    with pytest.raises(BadInput, match="no such file"):
        read_job(tmp_path / "job.yaml", tmp_path)


@settings(deadline=None, max_examples=300)
@given(st.sampled_from(range(len(FULL))), st.integers(0, 8), st.text("[]{}:,-?&*!|>'\"%<#~\\ \t\n09aé", max_size=6))
def test_a_slip_of_the_keyboard_is_at_worst_bad_input(path: Path, at: int, removed: int, typed: str) -> None:
    with suppress(BadInput):
        assert read(path, FULL[:at] + typed + FULL[at + removed :]).spec.command
