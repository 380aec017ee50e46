"""A valid file of each kind that people write, using as many of its keys as go together."""

JOBS = [
    """\
name: train
command: [python3, train.py, "--rate=${RATE}"]
cpus: 1.5
memory: 2G
gpus: 0.5
gpu_model: A100
array: 1-100:5%4
time: 1h30m
estimate: 00:10:00
cpu_burst: 5s
retries: 2
priority: -3
require: [zone=a, "!spot", glibc>=2.28]
tolerate: unreachable:10m
attach: {volume: 2}
env: {A: b}
folder: sub
stdout: out.{index:04}
after: [ok:4, "any:5.1"]
namespace: lab
""",
    """\
command: ./run.sh > log
function: [gzip, "sha256:2"]
gang: 2
disk: 1G
input: [data/, {source: a, target: b, optional: true}]
output: result::kept
checkpoint: state
checkpoint_signal: USR1
credential: X509=/tmp/proxy
container: docker://debian
on_memory_overuse: hold
env: [A=b]
export: none
""",
]

WORKFLOWS = [
    """\
name: flow
max_jobs: 4
submit_delay: 2s
variables: {text: words, out: "${text}.out"}
categories:
  big: {max_jobs: 1}
nodes:
  a: &plain
    command: wc ${text}
    pre: [echo, before]
    retries: 2
    priority: 3
    category: big
  b:
    <<: *plain
    parents: a
    array: 0-2
    env: {A: b}
  c:
    file: node.sub
    folder: .
    variables: {x: "${out}"}
    parents: [a, b]
  d: {include: inner.dag, parents: c}
  e: {final: true, command: "true", post: "true"}
"""
]

CLUSTERS = [
    """\
nodes:
  - name: n1
    cpus: 8
    memory: 16G
    disk: 1T
    gpus: [{model: A100, count: 2}]
    labels: {zone: a}
    traits: avx512
    taints: ["gpu=old:no-execute", {key: spot, after: 5m}]
    address: n1.lab
    devices:
      - name: fpga0
        driver: emulated
        type: emu
        regions: 2
        loaded: mixed
        load_time: 200ms
        options: {}
  - {name: n2, gpus: 2}
images:
  - {name: mixed, type: emu, functions: {gzip: 2}}
  - name: real
    file: top.xclbin
policy: default
"""
]

POLICIES = [
    """\
extends: default
plugins:
  spread:
  descheduler: {after: 5m}
  node-cap:
    jobs: 32
  fair-share:
    half_life: 7d
    shares: {ann: 2}
disable: [preemption]
order:
  filter: [node-ready, taints, ...]
weights:
  spread: 5
"""
]

SUBMIT_FILES = [
    """\
executable = run.sh
base = $Fn(executable)
n = $INT(Process, %03d)
arguments = "$(base) 'a b' $(n) $SUBSTR(base, 1, 2) $CHOICE(1, a, b) $ENV(HOME:none) $REAL(2 * 3)"
environment = "A=b C='d e'"
getenv = HOME, !US*
request_cpus = ifThenElse(2 > 1, 2, 1)
request_memory = 1.5 GB
request_disk = 10 * 1024
request_gpus = 1
priority = 5
requirements = (Arch == "X86_64") && (Machine == "a" || Machine == "b") && !HasX
if defined base
  output = out.$(Cluster).$(Process)
elif version >= 9.1
  hold = true
else
  error = err
endif
queue 2 x, y from [0:2] (
  1 2
  3, 4
)
""",
    """\
include : common.inc
universe = container
container_image = image.sif
initialdir = .
input = run.sh
transfer_input_files = run.sh, sub/
transfer_output_files = a, b
transfer_output_remaps = "a = sub/c; b = d/"
transfer_checkpoint_files = state
checkpoint_exit_code = 85
when_to_transfer_output = ON_EXIT_OR_EVICT
kill_sig = USR1
x509userproxy = run.sh
max_retries = 2
allowed_execute_duration = 60
+JobBatchName = "batch"
text @= end
  more
@end
queue 3
queue name matching files *.sh
queue in (a, b)
""",
]

DAGS = [
    """\
CONFIG dag.conf
INCLUDE inner.dag
JOB a node.sub DIR .
JOB b node.sub NOOP
JOB c {
  executable = run.sh
  arguments = $(x)
}
SUBDAG EXTERNAL d inner.dag
SPLICE e inner.dag
FINAL f node.sub
VARS a x="1" y="a \\" b"
VARS ALL_NODES APPEND z="2"
PARENT a b CHILD c e
SCRIPT DEFER 1 2 PRE a run.sh $JOB $RETRY
SCRIPT POST c run.sh $RETURN
RETRY a 3 UNLESS-EXIT 2
PRE_SKIP a 4
ABORT-DAG-ON c 5 RETURN 1
CATEGORY a big
MAXJOBS big 2
PRIORITY c 7
DONE b
"""
]

BATCH_SCRIPTS = [
    """\
#!/bin/bash
#SBATCH --job-name=train -N 1 -n 2
#SBATCH --cpus-per-task=2
#SBATCH --mem-per-cpu=1G
#SBATCH --time=1-02:03:04
#SBATCH --array=1-9:2%3
#SBATCH --gres=gpu:a100:2,fpga:gzip:1
#SBATCH --dependency=afterok:4:5_1,singleton
#SBATCH --constraint=avx512&big
#SBATCH --exclude=n[01-03,7],m1
#SBATCH --output=%x-%A_%3a.out
#SBATCH --export=NONE,A=b
#SBATCH --nice=5
#SBATCH --chdir=sub
srun ./run.sh
"""
]

BESIDE = {
    "run.sh": "#!/bin/sh\n",
    "node.sub": "executable = run.sh\narguments = $(x:none)\nqueue\n",
    "inner.dag": "JOB inner node.sub\n",
    "common.inc": "executable = run.sh\n",
    "dag.conf": "DAGMAN_MAX_JOBS_SUBMITTED = 3\n",
    "image.sif": "",
    "sub/kept": "",
}

TRACES = [
    """\
; MaxProcs: 128
1 0 5 100 4 -1 -1 4 200 -1 1 7 1 -1 1 -1 -1 -1
2 10 5 50.5 8 -1 -1 -1 40 -1 2 8 1 -1 1 -1 -1 -1
""",
    """\
name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time,scheduled_time
p1,12000,16384,1,460,V100,0,120,5
p2,1.2000E+04,512,2,1000,,10,20,
""",
]

NODE_LISTS = ["sn,cpu_milli,memory_mib,gpu,model\nn1,32000,262144,0,\nn2,64000,262144,2,P100\n"]

WORKLOAD = [
    {"id": 1, "submit": 0, "runtime": 5, "function": "gzip", "instances": 2, "memory": "1G", "time_limit": "1m"},
    {"id": "2", "submit": 1.5, "runtime": 5, "estimate": 4, "cpus": 0.5, "gpus": 1, "gpu_model": "A", "owner": "ada"},
    {"id": "3", "submit": 2, "runtime": 1, "priority": 1, "gang": 2, "require": ["a"], "tolerate": ["b:1m"]},
]
