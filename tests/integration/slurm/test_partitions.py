"""Partitions, accounts and QOS on a cluster whose operator has set them."""

import os
import pwd

import pytest

from support.batch_systems.slurm_commands import SlurmCommands
from support.cluster import LocalCluster

NODES = """
nodes:
  - {name: c1, cpus: 4, labels: {kind: cpu}}
  - {name: g1, cpus: 2, labels: {kind: gpu}}
  - {name: m1, cpus: 8, labels: {kind: bigmem}}
"""
SETTINGS = {
    "REFAB_SLURM_PARTITIONS": "batch:kind=cpu gpu:kind=gpu big:kind=bigmem,huge all",
    "REFAB_SLURM_ACCOUNTS": "phys123:optics chem7:chemistry",
    "REFAB_SLURM_QOS": "normal long",
}
SHOW = "echo $SLURM_JOB_PARTITION $SLURM_JOB_ACCOUNT $SLURM_JOB_QOS $REFAB_NODE"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), NODES, SETTINGS) as cluster:
        for namespace in ("optics", "chemistry"):
            cluster.client.set_namespace(namespace)
        cluster.client.add_user("ada", unix_user=pwd.getpwuid(os.getuid()).pw_name, namespaces=["default", "optics"])
        yield cluster


@pytest.fixture(scope="module")
def slurm(cluster, tmp_path_factory):
    """The commands of the user ada."""
    slurm = SlurmCommands.of_refab(cluster, tmp_path_factory.mktemp("work"))
    slurm.env |= {"REFAB_TOKEN": cluster.client.create_token("ada").token}
    return slurm


@pytest.mark.parametrize(
    ("options", "namespace", "shown"),
    [
        ("", "default", "batch default normal c1"),
        ("-p gpu -A phys123 -q long", "optics", "gpu phys123 long g1"),
        ("-p gpu,big -c 3 -A optics", "optics", "big optics normal m1"),
        ("-p gpu,all -w c1", "default", "all default normal c1"),
    ],
)
def test_a_job_runs_where_its_names_say_and_shows_them(cluster, slurm, options, namespace, shown):
    id = slurm.submit(f"--wait {options} --wrap '{SHOW}'")

    assert (slurm.folder / f"slurm-{id}.out").read_text() == f"{shown}\n"
    assert slurm.output(f"sacct -XnP -j {id} -o partition,account,qos,nodelist") == shown.replace(" ", "|") + "\n"
    assert cluster.client.job(id).namespace == namespace


def test_a_waiting_job_is_in_each_of_its_partitions_also_for_those_who_see_only_its_outline(cluster, slurm):
    (slurm.folder / "held.sh").write_text("#!/bin/sh\n#SBATCH -p gpu,big -A chem7 -H -J held\ntrue\n")
    id = cluster.refab("submit", "held.sh", cwd=slurm.folder).stdout.strip()

    assert cluster.client.job(id).spec.require == ("kind=bigmem,gpu,huge",)
    assert slurm.output("squeue -h -n held -p big -A chem7 -q normal -o '%P %a %g'") == "gpu,big chem7 chemistry\n"
    assert slurm.output("squeue -h -n held -p batch,nowhere; squeue -h -n held -q long") == ""


def test_a_named_namespace_overrides_the_account_but_for_sbatch_the_variable_does_not(cluster, slurm):
    (slurm.folder / "job.sh").write_text("#!/bin/sh\n#SBATCH -A phys123 -H\ntrue\n")

    named = cluster.refab("submit", "job.sh", "--namespace", "chemistry", cwd=slurm.folder).stdout.strip()
    by_default = slurm.output("REFAB_NAMESPACE=default sbatch --parsable job.sh").strip()

    assert slurm.output(f"squeue -h -S i -j {named},{by_default} -o '%a %g'") == "chemistry chemistry\nphys123 optics\n"


def test_a_script_in_a_workflow_gets_its_partition_and_account(cluster, slurm):
    (slurm.folder / "node.sh").write_text(f"#!/bin/sh\n#SBATCH -p gpu -A phys123 -o node.out\n{SHOW}\n")
    (slurm.folder / "flow.dag").write_text("JOB a node.sh\n")

    cluster.refab("submit", "flow.dag", "--wait", cwd=slurm.folder)

    assert (slurm.folder / "node.out").read_text() == "gpu phys123 normal g1\n"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("-p gpu,debug", "Invalid partition name specified: debug"),
        ("-A elsewhere", "Invalid account or account/partition combination specified"),
        ("-A chem7", "Invalid account or account/partition combination specified"),
        ("--qos high", "Invalid qos specification"),
    ],
)
def test_an_unknown_name_is_refused(slurm, option, message):
    for command in ("sbatch", "sbatch --test-only"):
        done = slurm.run(f"{command} {option} --wrap true")
        assert (done.returncode, done.stdout) == (1, "")
        assert message in done.stderr


def test_the_commands_list_what_is_set(cluster, slurm):
    assert slurm.output("sinfo -h -o '%P %N'") == "batch* c1\ngpu g1\nbig m1\nall c1,g1,m1\n"
    assert {"Default=NO", "Nodes=g1", "TotalCPUs=2"} <= set(slurm.output("scontrol show partition gpu").split())
    assert "Partitions=gpu,all" in slurm.output("scontrol show node g1")
    assert slurm.output("sacctmgr -nP -s list user ada format=account") == "default\noptics\nphys123\n"
    assert slurm.output("sacctmgr -nP list qos format=name") == "normal\nlong\n"
    assert "on nodes m1 in partition big" in slurm.run("sbatch --test-only -p gpu,big -c 3 --wrap true").stderr
    assert cluster.client.slurm_site().accounts == {"phys123": "optics", "chem7": "chemistry"}
