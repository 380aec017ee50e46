"""DAGMan files, YAML workflows and #SBATCH scripts, and what all kinds of file have in common."""

import os
import subprocess

import pytest

from refab_common.errors import BadInput
from refab_common.units import GIB

SUBMIT = {"a.sub": "executable = /bin/echo\narguments = $(JOB) $(x) $(y)\ny = own\nqueue\n"}


def nodes(described):
    return {node.name: node for node in described.nodes}


def test_a_rescue_file_of_dagman_draws_a_warning_whose_advice_works(read):
    dag = "JOB a a.sub\nJOB b a.sub\nSPLICE s inner.dag\n"
    files = {"a.sub": "executable = /bin/true\nqueue", "inner.dag": "JOB i a.sub\nJOB j a.sub"}
    files |= {"given.rescue001": "DONE b", "given.rescue003": "# Rescue DAG file\nDONE a\nDONE s+i\nRETRY s+j 2\n"}
    (warning,) = read(dag, files).warnings
    assert "rescue file given.rescue003 is not read" in warning
    described = read(dag + warning.split("`")[1])
    assert ([node.name for node in described.nodes if node.done], described.warnings) == (["a", "s+i"], [])
    assert nodes(described)["s+j"].retries == 2
    with pytest.raises(BadInput, match="given:4: there is no node k"):
        read(dag + "DONE s+k")


def test_a_dag_says_all_that_dagman_lets_it(read, tmp_path):
    dag = """
        PARENT a b CHILD s
        JOB a a.sub
        JOB b ../a.sub DIR sub DONE
        INCLUDE more.dag
        SPLICE s inner.dag
        SUBDAG EXTERNAL later written-by-a.dag
        FINAL last {
            executable = /bin/true
        }
        PARENT s CHILD later
        VARS ALL_NODES x="all"
        VARS a x="\\"quoted\\"" y="loses"
        VARS c APPEND y="wins"
        RETRY a 3 UNLESS-EXIT 2
        SCRIPT POST a check $JOB $RETURN
        CATEGORY a io
        MAXJOBS io 2
        PRIORITY a -5
        DONE c
    """
    inner = "JOB i a.sub\nJOB j a.sub NOOP\nPARENT i CHILD j\nCATEGORY i io\nMAXJOBS io 1"
    files = {"more.dag": "JOB c a.sub", "inner.dag": inner, "check": ""}
    described = read(dag, files | {"a.sub": SUBMIT["a.sub"].replace("$(x)", "")})
    found, a = nodes(described), nodes(described)["a"]
    assert {name: (node.parents, node.within) for name, node in found.items() if node.parents or node.within} == {
        "s": (("a", "b"), None),
        "later": (("s",), None),
        "s+i": ((), "s"),
        "s+j": (("s+i",), "s"),
    }
    assert (a.retries, a.unless_exit, a.category, a.priority, a.file.variables["x"]) == (3, 2, "io", -5, '"quoted"')
    assert (a.post.spec.command, a.post.spec.local) == (("./check", "a", "$REFAB_RETURN"), True)
    assert [name for name, node in found.items() if node.done] == ["b", "c"]
    assert (found["b"].file.folder, found["c"].file.overrides) == (str(tmp_path / "sub"), {"y": "wins"})
    assert (found["last"].final, found["s+j"].file, found["s+i"].category) == (True, None, "s+io")
    assert {name: limit.max_jobs for name, limit in described.rules.categories.items()} == {"io": 2, "s+io": 1}
    commands = {name: inner.nodes[0].job.spec.command for name, inner in described.node_files.items()}
    assert commands == {"a": ("/bin/echo", "a", "own"), "s+i": ("/bin/echo", "s+i", "own"), "last": ("/bin/true",)}
    assert (list(described.missing), len(described.warnings)) == ([], 1)
    assert "written-by-a.dag does not exist yet" in described.warnings[0]


def test_a_yaml_workflow_has_variables_steps_and_sub_workflows(read, tmp_path):
    text = """
        variables: {size: 1G, who: file}
        submit_delay: 2s
        categories: {io: {max_jobs: 2}}
        nodes:
          a: {command: 'echo ${who} ${HOME}', memory: '${size}', pre: [make], retries: 2, category: io}
          merged: {include: flows/inner.yaml, parents: a, variables: {word: 'from ${who}'}}
          later: {file: a.sub, parents: [merged]}
    """
    inner = {"flows/inner.yaml": "max_jobs: 3\nnodes: {i: {command: [echo, '${word}'], retries: 1}}"}
    described = read(text, SUBMIT | inner, overrides={"who": "user"})
    found = nodes(described)
    assert (found["a"].job.spec.command[-1], found["a"].job.spec.memory_bytes) == ("echo user ${HOME}", GIB)
    assert (found["a"].retries, found["merged+i"].retries, found["merged+i"].job.spec.retries) == (2, 0, 1)
    assert found["merged+i"].job.spec.command == ("echo", "from user")
    assert (described.rules.submit_delay, described.rules.groups["merged"].max_jobs) == (2, 3)
    assert found["later"].file.path == str(tmp_path / "a.sub")


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (
            "JOB a a.sub\nJOB b a.sub\nPARENT a CHILD b\nPARENT b CHILD a",
            "given:4: these nodes form a cycle: a -> b -> a",
        ),
        ("JOB first a.sub\nPARENT frist CHILD first", "given:2: the parent frist is not a node; did you mean first?"),
        ("JOB a a.sub\nJOB a a.sub", "given:2: the node a is already on line 1"),
        ("JOB a a.sub\nSPLICE s nowhere.dag", "given:2: the file nowhere.dag does not exist"),
        ("JOB a a.sub\nSUBDAG EXTERNAL s given", "given:2: given leads back to itself"),
        ("JOB a a.sub\nINCLUDE given", "given:2: given leads back to itself"),
        ("JOB a a.sub\nRETRY a often", "given:2: 'OFTEN' is not a whole number"),
        ("JOB a a.sub\nVARS a x=1", "given:2: 'x=1' does not set a variable"),
        ("JOB a a.sub\nFINAL f a.sub\nPARENT a CHILD f", "given:3: f is a final node"),
        ("JOB a broken.sub", "broken.sub:2: this is not a queue statement"),
        ("nodes:\n  a: {command: x, parents: b}\n  b: {command: x, parents: a}", "given:2: these nodes form a cycle"),
        ("nodes:\n  a:\n    parents:\n      - c", "given:4: the node a has the unknown parent c"),
        ("nodes:\n  a:\n    comand: x", "given:3: unknown key 'comand'; did you mean 'command'?"),
        ("nodes:\n  a:\n    file: a.sub\n    cpus: 2", "given:4: cpus: is for a node with a command"),
        ("nodes:\n  a:\n    include: nowhere", "given:3: the file nowhere does not exist"),
        ("nodes:\n  a:\n    command:", "given:3: command: is empty"),
        ("#SBATCH --time=soon\ntrue", "given:1: --time: 'soon' is not a time"),
        ("#!/bin/sh\n#SBATCH --array=9-1\ntrue", "given:2: array"),
    ],
)
def test_mistakes_are_refused_with_their_file_and_line(read, text, error):
    with pytest.raises(BadInput) as raised:
        read(text, SUBMIT | {"broken.sub": "executable = x\nqueue many"})
    assert str(raised.value).startswith(error)


def test_only_what_no_earlier_step_could_write_counts_as_missing(read):
    dag = "JOB a b.sub\nJOB b b.sub\nJOB c no.sub\nJOB d made.sub\nSCRIPT PRE d /bin/true\nPARENT a CHILD b c"
    described = read(dag, {"b.sub": "executable = /bin/cat\ntransfer_input_files = $(JOB).in\nqueue"})
    assert list(described.missing) == [
        "b.sub:2: the input a.in does not exist",
        "given:3: the file no.sub does not exist",
    ]
    assert sum("does not exist yet" in warning for warning in described.warnings) == 2


def test_what_a_dag_says_in_vain_is_named(read):
    warnings = read("JOB a a.sub NOOP\nDOT a.dot\nRERTY a 2\nSERVICE s a.sub", SUBMIT).warnings
    assert sorted(warnings) == [
        "given:2: DOT has no meaning here, and is ignored",
        "given:3: RERTY is not a known keyword, so its line is ignored; did you mean RETRY?",
        "given:4: SERVICE has no meaning here, so the node s (a.sub) is not run",
    ]


def test_dag_lines_that_would_do_nothing_draw_a_warning(read):
    dag = 'JOB a x NOOP\nSPLICE s inner\nVARS s x="1"\nCATEGORY a heavy\nMAXJOBS haevy 1\nMAXJOBS +shared 1'
    assert read(dag, {"inner": "JOB b x NOOP"}).warnings == [
        "given:3: s is a splice, so its VARS are ignored; set them in its file",
        "given:5: no node of this file is in the category haevy, so it caps nothing; did you mean heavy?",
    ]


def test_an_sbatch_script_asks_for_resources(read):
    script = """#!/bin/bash
#SBATCH -J fit --ntasks=2 -c 3   # it's six
#SBATCH --mem-per-cpu=1G --time 1-02:03 --gres=gpu:a100:2 --array=1-9%2
#SBATCH -o logs/%x-%A_%3a.out --dependency=afterok:4:5_1,afternotok:6 --exclude=n[08-09]
#SBATCH --switches=1 --mem-per-cup=1
echo
#SBATCH --mem=1
"""
    described = read(script)
    spec = described.nodes[0].job.spec
    assert (spec.name, spec.cpus, spec.memory_bytes, spec.gpus, spec.gpu_model) == ("fit", 6, 6 * GIB, 2, "a100")
    assert (spec.time_limit, spec.indexes, spec.throttle, spec.require) == (93780, "1-9", 2, ("node!=n08,n09",))
    assert spec.stdout == spec.stderr == "logs/fit-{submission}_{index:03}.out"
    assert spec.after == ("ok:4", "ok:5.1", "failed:6")
    assert sorted(described.warnings) == [
        "given:5: --mem-per-cup is not a known option, and is ignored; did you mean --mem-per-cpu?",
        "given:5: --switches has no meaning here, and is ignored",
        "given:7: #SBATCH --mem=1 comes after the first command, and is ignored, as Slurm does",
    ]


@pytest.mark.parametrize(
    ("script", "output"),
    [
        ("#!/bin/bash\n#SBATCH -a 2-6:2 -c 2\necho $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID", "7 4\n"),
        ("#SBATCH -c 2\necho $SLURMD_NODENAME $LINENO ${REFAB_SCRIPT-gone}", "n1 2 gone\n"),
        ('#!/bin/bash -u\n#SBATCH -n 1\n[ "${BASH_SOURCE[0]}" = "$0" ] && echo main', "main\n"),
        ("#!/bin/bash -\n#SBATCH -n 1\necho ran", "ran\n"),
        ("#!/usr/bin/env python3\n#SBATCH -J j\nprint('$HOME `x` \\\\ {}')\nEND = 1", "$HOME `x` \\ {}\n"),
    ],
)
def test_a_script_runs_as_it_was_written_with_slurms_variables(read, tmp_path, script, output):
    task = read(script).nodes[0].job
    spec = task.spec.filled("7.4", 1, "n1")
    env = {"PATH": os.environ["PATH"], "REFAB_SCRIPT_FOLDER": str(tmp_path / "own")} | task.env | spec.variables
    assert subprocess.run(spec.command, env=env, capture_output=True, text=True, check=True).stdout == output


@pytest.mark.parametrize(
    "text",
    [
        "<executable> = /bin/echo\n<request_memory> = 2<g>\n<arguments> = $(<process>) $(v)\n<queue> v <in> (a b)\n",
        '<job> a a.sub <dir> .\n<job> b a.sub\n<parent> a <child> b\n<vars> <all_nodes> x="1"\n<retry> b 2\n',
        "#!/bin/sh\n#SBATCH --<mem>=2<g>\necho hi\n",
        "<command>: echo hi\n<memory>: 2<g>\n",
        "<nodes>:\n  a:\n    <command>: echo hi\n  b:\n    <parents>: [a]\n",
    ],
)
def test_a_bom_crlf_and_the_case_of_keywords_change_nothing(read, text):
    def essence(described):
        return [node.model_dump(exclude={"job": {"env"}}) for node in described.nodes]

    parts = text.replace(">", "<").split("<")
    plain, loud = "".join(parts), "".join(part.upper() if at % 2 else part for at, part in enumerate(parts))
    assert read(b"\xef\xbb\xbf" + plain.replace("\n", "\r\n").encode(), SUBMIT).nodes == read(plain, SUBMIT).nodes
    assert essence(read(loud, SUBMIT)) == essence(read(plain, SUBMIT))
