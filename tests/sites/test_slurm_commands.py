"""Runs the same commands on Debian's Slurm and on Refab, and compares their output and exit statuses.

Both clusters have the same two nodes, and get the same jobs in the same order, so that the jobs have the same ids.
"""

import re

import pytest

from support.batch_systems import sites
from support.batch_systems.slurm_commands import SlurmCommands
from support.cluster import LocalCluster

NODES = "nodes: [{name: one, cpus: 2, memory: 4G}, {name: two, cpus: 2, memory: 4G}]"
MAKE_SLURM_ALIKE = """set -e
scontrol delete PartitionName=wide
scontrol update PartitionName=main Nodes=one,two
sacctmgr -i add account default
sacctmgr -i add user root account=default
"""
ENDED_JOBS = [
    "--wrap true",
    "-J fails --wrap 'exit 3'",
    "-J killed --wrap 'kill -9 $$'",
]
OTHER_JOBS = [
    "-H -t 90 -J held --nice=5 --wrap true",
    "-H -J cancelled --wrap true",
    "-J averylongname -t 1-0 -o out-%j.txt --wrap 'sleep 900'",
    "-J waits -d afterok:6 --wrap true",
    "-J stopped --wrap 'sleep 900'",
    "-J array -H -a 1-9%2 --wrap true",
]
"""They get the ids 4 to 9."""

SACCT_FIELDS = (
    "JobID,JobIDRaw,JobName,State,ExitCode,NodeList,Start,End,Submit,Elapsed,Timelimit,TimelimitRaw,ReqMem,AllocCPUS,"
    "NCPUS,ReqCPUS,NNodes,AllocTRES,ReqTRES,CPUTime,User,UID,Account,QOS,NTasks,Eligible,DerivedExitCode,Partition"
)
SHOWN_KEYS = (
    "JobId|ArrayJobId|ArrayTaskId|ArrayTaskThrottle|JobName|UserId|Nice|Account|QOS|JobState|Reason|Dependency|Requeue|"
    "Restarts|BatchFlag|ExitCode|RunTime|TimeLimit|SubmitTime|Partition|ReqNodeList|NodeList|BatchHost|NumNodes|"
    "NumCPUs|NumTasks|CPUs/Task|TRES|MinMemoryNode|Features|WorkDir|StdIn|StdOut|StdErr"
)
NODE_KEYS = "NodeName|CPUAlloc|CPUTot|Gres|RealMemory|AllocMem|State|Partitions|CfgTRES|AllocTRES"
PARTITION_KEYS = "PartitionName|Default|MaxTime|Nodes|State|TotalCPUs|TotalNodes"

QUERIES = f"""
squeue -S i
squeue -l --me --sort=-i
squeue -t all -S i
squeue -r -S i -j 9
squeue --start -j 4
squeue -j 1
squeue -j 99
squeue -j 98,99
squeue -r -j 9_1,9_2
squeue -j 9_3
squeue -h -j 6,7
squeue -j x
squeue -j ''
squeue -j 6 -O tres-per-job,tres-per-task
squeue -t nothing
squeue --colour
squeue -n held,waits -u root -S j
squeue -w one -A default -p main
squeue -t all -S i -j 1,2,4,6,7,9 -o '%a|%B|%C|%c|%D|%E|%F|%f|%i|%K|%k|%l|%M|%m|%N|%P|%q|%R|%r|%T|%t|%U|%u|%V|%Z|%b|%y'
squeue -j 6 -o 'a %5i|%.5i|%3j|%.3j| %S %e z'
squeue -S i -O 'jobid,name:5,state:.10,tres-alloc:40,exit_code:|,username,reasonlist,ArrayTaskID,JobArrayID,NumTasks'
squeue --noheader --format='%i %t' --job '6,7'
squeue --format='%i|%T' --states=all --noheader --name fails
squeue --noheader -o '%i %t' -t all -p main -u root -S i
squeue --user=root --states=PD,CF,RF,RH,RQ,SE --noheader --format=%i -r | sort
squeue --user=root --states=R,S,CG,RS,SI,SO,ST --noheader --format=%i -r
squeue -h --format '%i %t %M' | sort
SQUEUE_FORMAT='%i %j' squeue -j 6
sacct -j 1,2,3,6,8
sacct -X -j 1,2,3,4,5,6,7,8,9 -b
sacct -j 2,6,8 -o {SACCT_FIELDS}
sacct -j 2,3,6,8 -P -o {SACCT_FIELDS}
sacct -p -j 2.batch
sacct -X -j 2 -o jobid%-6,state%4,jobn
sacct -X -s R
sacct -X -s CD
sacct -Xn -s CD,F -S today -E now
sacct -Xn -S now-1hour --name=fails,killed -u root --delimiter=, -P
sacct -Xn -S 2020-01-01 -E 2020-01-02T10:00
sacct -X -j 6 --units=G -o ReqMem
sacct -j 99
sacct -j x
sacct -o nothing
sacct -s nothing
sacct -S nothing
sacct -o JobID,State,NodeList --parsable2 -j 2 -j 9
sacct -X --noheader --format=jobid,state%20 --job '1,2,8'
sacct -XPn --clusters all --format=JobIdRaw,State --starttime 2020-12-23T17:00 --endtime now --name fails
sacct -j 2 -n -X -o nodelist%-256
sacct -n -j 1,2,3 --format JobIDRaw,State,ExitCode -P -S 2020-01-01T00:00:00 -E now
sacct -nu root -o Account%256 '|' tail -1
sinfo
sinfo -N
sinfo -l
sinfo -Nl
sinfo -s
sinfo -R
sinfo -t idle
sinfo -t down
sinfo -n two
sinfo -p nothing
sinfo -o %P
sinfo -a -o '%P %G %l %p %c %m'
sinfo -o '%R|%a|%A|%F|%C|%D|%E|%f|%N|%z|%X|%Y|%Z|%d|%w|%L|%s|%g|%h|%r'
sinfo -N -O partition,nodelist:8,cpusstate,gres,statelong,statecompact,memory,allocmem,features,time,nodeaiot
scontrol show job 2 | grep -oE '\\b({SHOWN_KEYS})=[^ ]*'
scontrol -o show job 6 | grep -oE '\\b({SHOWN_KEYS})=[^ ]*'
scontrol show jobid=7 | grep -oE '\\b({SHOWN_KEYS})=[^ ]*'
scontrol show job 9 | grep -oE '\\b({SHOWN_KEYS})=[^ ]*'
scontrol show job 99
scontrol show node one,two | grep -oE '\\b({NODE_KEYS})=[^ ]*'
scontrol show node nothing
scontrol show partition | grep -oE '\\b({PARTITION_KEYS})=[^ ]*'
scontrol show partition nothing
scontrol show res
scontrol show config | grep -E '^(MinJobAge|SLURM_VERSION) '
scontrol show hostnames 'n[08-10],m,r[1-2]x[1,3]'
SLURM_NODELIST='n[1-2]' scontrol show hostname
scontrol show hostlist n1,n2,n3,m,n5,n08,n09,n10
scontrol show hostlistsorted n3,n2,m
scontrol show nothing
scontrol nothing
sacctmgr -n -s list user root format=account%256 | grep default
sacctmgr show qos format=name
sshare -U --format Account%256 --noheader | grep default
squeue --version | grep -c '^slurm.* [0-9]*[.][0-9]'
"""
REFUSED_OR_IGNORED = """
sbatch --colour
sbatch nothing.sh
sbatch
echo true | sbatch
printf '#!/bin/sh\\r\\ntrue\\r\\n' | sbatch
sbatch --wrap true argument
scancel
scancel 99
scancel 1
scancel x
scancel -s USR1 99
scancel -s NOTHING 6
scancel -t nothing
scancel -u nosuchuser
scancel -n nothing; scancel -n nothing 6; squeue -hj 6 -o %T
scontrol hold 99
scontrol hold 1
scontrol hold 4
scontrol release 6
scontrol requeue 4
scontrol requeue 99
scontrol update JobId=4 Colour=red
scontrol update JobId=99 TimeLimit=1
scontrol update JobId=1 TimeLimit=1
"""
CHANGES = """
scontrol update JobId=4 TimeLimit=+10 JobName=renamed; squeue -j 4 -o '%j %l'
scontrol update JobId=6 TimeLimit=2-0; squeue -j 6 -o %l
scontrol update job 4 MinMemoryCPU=200; squeue -j 4 -o %m
scontrol uhold 7; squeue -j 7 -o '%T %r'
scancel '9_[1-2]' 9_5; squeue -r -j 9 -S i
scancel -t PD -n array; squeue -j 9
scontrol update NodeName=two State=DRAIN Reason=fan; sinfo; sinfo -R -o '%E %N'; sinfo -t drain -o '%T %N %C'
scontrol update NodeName=two State=RESUME; sinfo -R
sbatch --mem=100 -W --wrap 'exit 3' | cut -d' ' -f1-3; exit ${PIPESTATUS[0]}
sbatch --mem=100 -WQ --wrap 'kill -9 $$'
sbatch --mem=100 -WQ -a 1-3 --wrap 'exit $SLURM_ARRAY_TASK_ID'
printf '#!/bin/sh\\n#SBATCH -J own -o a.txt\\necho "$SLURM_JOB_NAME:$1:$2"' >a.sh; sbatch -WQ a.sh -x 'y z'; cat a.txt
SBATCH_JOB_NAME=variable sbatch -WQ <a.sh; cat a.txt
SBATCH_JOB_NAME=variable sbatch -WQ --job=option a.sh; cat a.txt
A=1 B=2 sbatch -WQ -o b.txt --export=A,C=3 --wrap 'echo "$A,$B,$C"'; cat b.txt
sbatch --test-only --wrap true 2>&1 | grep -c 'Job [0-9]* to start at .* using 1 processors on nodes .* partition main'
"""


def _submit_jobs(commands):
    for options in ENDED_JOBS:
        commands.run(f"sbatch --wait --mem=100 -A default -q normal -w one {options}")
    for options in OTHER_JOBS:
        commands.submit(f"--mem=100 -A default -q normal -w one {options}")
    commands.await_output("squeue -h -t R -S i -o %i", "6\n8\n")
    commands.output("scancel 5 8")
    commands.await_output("squeue -h -j 5,8", "")
    # Slurm's accounting learns of changes a few seconds later.
    states = "COMPLETED FAILED FAILED PENDING CANCELLED RUNNING PENDING CANCELLED PENDING "
    commands.await_output("sacct -XnP -j 1,2,3,4,5,6,7,8,9 -o State | cut -d' ' -f1 | tr '\\n' ' '", states)
    commands.await_output("sacct -nP -j 8.batch -o State", "CANCELLED\n")


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    with (
        sites.slurm(tmp_path_factory.mktemp("site"), accounting=True) as env,
        LocalCluster(tmp_path_factory.mktemp("home"), NODES) as cluster,
    ):
        slurm = SlurmCommands(env, tmp_path_factory.mktemp("slurm"))
        refab = SlurmCommands.of_refab(cluster, tmp_path_factory.mktemp("refab"))
        slurm.output(MAKE_SLURM_ALIKE)
        for node in cluster.client.nodes():
            traits = ",".join(sorted(label for label, value in node.labels.items() if not value))
            slurm.output(f"scontrol update NodeName={node.name} AvailableFeatures={traits} ActiveFeatures={traits}")
        _submit_jobs(slurm)
        _submit_jobs(refab)
        yield slurm, refab


def _result(commands, line):
    """Returns the exit status and the output, without what depends on the clock or on the folder."""
    done = commands.run(line)
    text = done.stdout.replace(str(commands.folder), "FOLDER")
    text = re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", "YYYY-MM-DDThh:mm:ss", text)
    text = re.sub(r"^\w{3} \w{3} .* \d{4}$", "DATE", text, flags=re.MULTILINE)
    text = re.sub(r"\b00:0\d:\d\d\b", "00:0m:ss", text)
    text = re.sub(r"(?<![\d:])\d:\d\d(?![\d:])", "m:ss", text)
    return f"{text}exit status {done.returncode}"


@pytest.mark.parametrize("line", [line for line in (QUERIES + REFUSED_OR_IGNORED + CHANGES).splitlines() if line])
def test_refab_answers_as_slurm_does(both, line):
    slurm, refab = both

    assert _result(refab, line) == _result(slurm, line)


def test_a_job_on_two_nodes_is_shown_as_one(both):
    for commands in both:
        commands.submit("-J wide -N 2 -n 2 --mem=100 --wrap 'sleep 900'")
        commands.await_output("sacct -XnP --name wide -o State", "RUNNING\n")
    line = (
        "squeue -n wide -o '%T %D %C %N %m %B'; sacct -XP --name wide -o NNodes,AllocCPUS,NodeList,AllocTRES,ReqMem; "
        "squeue -h -w two -o %j; sinfo"
    )
    slurm, refab = both

    assert _result(refab, line) == _result(slurm, line)


@pytest.mark.parametrize("tasks", ["-n 1", "-N 1", "--ntasks-per-node=1"])
def test_a_script_has_slurms_directives_and_variables(both, tasks):
    script = """#!/bin/bash
#SBATCH -J script -A default -o script.out -t 5 -c 2 --mem-per-cpu=100 --ntasks-per-core=1 --begin=now -d singleton
#sbatch -J lower
  #SBATCH -J indented
echo "$SLURM_JOB_NAME was restarted ${SLURM_RESTART_COUNT-no} times"
env | grep -E '^SLURM_(CPUS_|MEM_|NTASKS|NPROCS|NNODES|TASKS_|JOB_(USER|.ID|ACCOUNT|PARTITION|NUM|CPUS))' | sort
"""
    slurm, refab = both
    for commands in both:
        commands.output("scancel --me")
        commands.submit(f"--wait {tasks}", script)

    assert _result(refab, "cat script.out") == _result(slurm, "cat script.out")


def test_a_job_waits_for_the_start_of_another_or_for_one_of_several(both):
    results = []
    for commands in both:
        commands.output("scancel --me")
        first, second = (commands.submit("-H --mem=100 --wrap 'sleep 900'") for _ in range(2))
        commands.submit(f"-J follows --mem=100 -d after:{first} --wrap 'sleep 900'")
        commands.submit(f"-J either --mem=100 -d 'afterok:{second}?after:{first}' --wrap 'sleep 900'")
        commands.await_output("squeue -h -n follows,either -o %r", "Dependency\n" * 2)
        shown = commands.output("squeue -h -n follows,either -S j -o %E")
        results.append(shown.replace(first, "FIRST").replace(second, "SECOND"))
        commands.output(f"scancel {second}; scontrol release {first}")
        commands.await_output("squeue -h -n follows,either -o %T", "RUNNING\n" * 2)

    assert results[1] == results[0]


STEPS = """#!/bin/bash
srun true
srun -n1 -N1 -J named sh -c 'exit 3'
srun -n1 -N1 /bin/sh -c 'kill -USR1 $$'
srun -n1 -N1 --exact no-such-program
srun -K1 sh -c '[ $SLURM_PROCID = 1 ] && exit 9; exec sleep 50'
srun -n1 -N1 -t 5 sleep 900; echo $? > first
srun -n1 -N1 sleep 900; echo $? > second
"""


def test_steps_are_listed_and_cancelled_as_in_slurm(both):
    results = []
    for commands in both:
        commands.output("scancel --me")
        id = commands.submit("-H -J steps -A default -N2 -n4 --mem=200", STEPS)
        commands.await_output(f"sacct -nPX -j {id} -o JobName", "steps\n")  # Slurm's accounting lags behind.
        commands.output(f"scontrol release {id}")
        commands.await_output(f"squeue -h --steps={id}.5 -o %j", "sleep\n")
        shown = _result(commands, f"squeue -s -j {id}; squeue -s -j {id} -o '%A %l %U'; squeue -s -j 99")
        commands.output(f"scancel {id}.5")
        commands.await_output(f"squeue -h --steps={id}.6 -o %j", "sleep\n")
        assert commands.run(f"scancel {id}.0").returncode
        commands.run(f"scancel --signal=USR1 {id}.6")
        commands.await_output(f"sacct -nPX -j {id} -o State", "COMPLETED\n")
        fields = "JobID,JobName,State,ExitCode,NodeList,NCPUS,NNodes,NTasks,AllocTRES,Account,Timelimit,DerivedExitCode"
        # Refab does not record who has cancelled a step.
        line = f"cat first second; sacct -P -j {id} -o {fields} | sed 's/ by 0//'; sacct -j {id}.1; sacct -Xb -j {id}"
        results.append(re.sub(rf"(?m)^( *){id}\b", r"\1ID", f"{shown}\n{commands.output(line)}"))

    assert "ID.6|sleep|CANCELLED|0:10" in results[0]
    assert results[1] == results[0]
