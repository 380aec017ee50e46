"""What becomes of a batch script that calls `srun` where that program cannot run."""

import subprocess

import pytest


@pytest.mark.parametrize(
    ("body", "must_wait"),
    [
        ("echo # srun", False),
        ("srun ./program -n 2 > log 2>&1 && echo done", False),
        ("for x in a b; do\n  time srun python train.py $x\ndone", False),
        ("#SBATCH -n 2\nsrun ./program", True),
        ("srun --output=log ./program", True),
        ("srun $OPTIONS ./program", True),
        ("srun \\\n  -n2 ./program", True),
        ("srun ./first; srun -n2 ./second", True),
        ("srun ./program &\nwait", True),
        ("timeout 5 srun ./program", True),
        ("export SLURM_NTASKS=2\nsrun ./program", True),
        ("sh <<END\nsrun ./program\nEND", True),
        ("echo $BASH_SOURCE\nsrun ./program", True),
    ],
)
def test_only_plain_calls_with_one_task_can_run_without_the_program(read, body, must_wait):
    assert read(f"#!/bin/bash\n#SBATCH --mem=1G\n{body}\n").nodes[0].job.spec.tasks.uses_srun == must_wait


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(
    ("call", "status", "output"), [("srun echo task", 0, "task\nend\n"), ("srun -l echo task | cat", -9, "")]
)
def test_without_a_working_program_a_call_is_done_or_ends_the_script(read, tmp_path, shell, call, status, output):
    (tmp_path / "srun").write_text("#!/no/such/python\n")
    (tmp_path / "srun").chmod(0o755)
    job = read(f"#!/bin/{shell}\n#SBATCH --mem=1G\n{call}\necho end\n").nodes[0].job
    env = {"PATH": "/usr/bin:/bin", "REFAB_SLURM_PATH": str(tmp_path), "REFAB_SCRIPT": job.env["REFAB_SCRIPT"]}
    done = subprocess.run(job.spec.command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, "cannot run srun" in done.stderr) == (status, output, bool(status))
