"""The file store on a real S3 server."""

import hashlib
import os
import subprocess
import urllib.request
from contextlib import suppress

import pytest
import s3fs

from refab_ops.local_cluster.ports import free_port
from support.cluster import LocalCluster
from support.jobs.checkpoints import check_checkpoints
from support.programs.tools import find_tool
from support.waiting import wait_until

KEY, SECRET = "refab", "refab-test-secret"


@pytest.fixture
def endpoint(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    variables = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [find_tool("minio", "minio-server"), "server", "--quiet", "--address", address, tmp_path / "s3"]

    def answers():
        with suppress(OSError), urllib.request.urlopen(f"http://{address}/minio/health/cluster", timeout=5):
            return True

    with subprocess.Popen(command, env=variables | {"HOME": str(tmp_path), "PATH": os.defpath}) as server:
        try:
            wait_until(answers, "MinIO")
            yield f"http://{address}"
        finally:
            server.kill()


def test_inputs_outputs_and_checkpoints_pass_through_s3_and_old_ones_go(endpoint, tmp_path, monkeypatch):
    access = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": endpoint}
    for name, value in (access | {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(name, value)
    bucket = s3fs.S3FileSystem(use_listings_cache=False)
    bucket.mkdir("store")
    settings = {"REFAB_FILE_STORE": "s3://store/refab", "REFAB_FILE_SWEEP_INTERVAL": "1s"}
    nodes = "nodes: [{name: n1, cpus: 1}, {name: n2, cpus: 1}]"
    (folder := tmp_path / "work").mkdir()
    with LocalCluster(tmp_path / "home", nodes, settings | {"REFAB_JOB_FILE_RETENTION": "10s"}) as local:
        check_checkpoints(local, folder)
        result = (folder / "result").read_bytes()
        key = f"store/refab/jobs/{hashlib.sha256(result).hexdigest()}"
        assert bucket.cat_file(key) == result
        wait_until(lambda: not bucket.exists(key), "a sweep")
