"""A worker's start: which node it is, how it reaches the bus, and for how long it stays."""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from refab.home import refab_home
from refab_common.bus.credentials import Credential
from refab_common.contracts.cluster import NodeConfig
from refab_common.errors import BadInput
from refab_common.runtime.process import run_process
from refab_common.settings import RuntimeSettings, from_environment
from refab_common.subjects import token as subject_token
from refab_common.validation import checked
from refab_ops.local_cluster.plan import this_machine
from refab_ops.node.enrolment import Enrolment, enrol_host, enrol_pilot, enrolled_here
from refab_worker.app import serve
from refab_worker.devices.hardware import Preloads
from refab_worker.node.capacity import given_end, hide_ungranted_gpus
from refab_worker.node.lifetime import LifetimeLimits

_NO_WAY_IN = "--join and REFAB_JOIN_TOKEN go together; `refab nodes join-token` prints a command with both"


def run_worker(
    cluster: Path | None,
    node: str | None,
    size: dict[str, str],
    urls: Sequence[str],
    join_timeout: float,
    end: float | None,
    idle_timeout: float | None,
) -> None:
    token = os.environ.pop("REFAB_JOIN_TOKEN", "")
    if token and not urls:
        raise BadInput(_NO_WAY_IN)
    if idle_timeout == 0:
        raise BadInput("--idle-timeout must be above 0")
    settings = from_environment(RuntimeSettings)
    data = settings.data_dir.absolute() if os.environ.get("REFAB_DATA_DIR") else refab_home() / "enrolled"
    is_set_up = not urls and settings.nats_credentials is not None
    if not (node or cluster or token or is_set_up) and len(enrolled := enrolled_here(data)) == 1:
        node = enrolled[0]
    config, images = _described(cluster, node) if cluster else (checked(NodeConfig, name=node or this_machine()), {})
    sized = checked(NodeConfig, name=config.name, **size)
    config = config.model_copy(update={key: getattr(sized, key) for key in size})
    hide_ungranted_gpus()
    with ExitStack() as cleanup:
        if token and not token.startswith("join.."):  # A pilot's, whose worker is new each time.
            if not os.environ.get("REFAB_DATA_DIR"):
                scratch = tempfile.TemporaryDirectory(prefix="refab-worker-", ignore_cleanup_errors=True)
                data = Path(cleanup.enter_context(scratch))
            if admission := enrol_pilot(settings.model_copy(update={"data_dir": data}), urls, token, join_timeout):
                config = config.model_copy(update={"name": admission.node, "labels": config.labels | admission.labels})
        elif token:
            enrol_host(settings.model_copy(update={"data_dir": data}), config.name, urls, token, join_timeout)
        if not is_set_up and (enrolment := Enrolment.read(folder := data / f"worker.{config.name}")):
            os.environ.update(
                enrolment.variables(folder) | _given("REFAB_NATS_URL", "REFAB_TLS_CA"), REFAB_DATA_DIR=str(data)
            )
        elif urls:
            raise BadInput(_NO_WAY_IN)
        _take_role(config.name)
        # A cluster that itself runs in a Slurm job ends with it, and so has nothing to drain for.
        end = min(filter(None, (end, given_end() if urls else None)), default=None)
        if end is not None and end <= time.time():
            raise BadInput("the wall time was over before the worker had started; give it more")
        run_process(partial(serve, config, images, limits=LifetimeLimits.of(time.time(), end, idle_timeout)))


def _given(*names: str) -> dict[str, str]:
    return {name: value for name in names if (value := os.environ.get(name))}


def _take_role(node: str) -> None:
    if path := os.environ.get("REFAB_NATS_CREDENTIALS"):
        credential = Credential.read(Path(path))
        if (
            credential.role in ("worker", "submit-side", "observer")
            and credential.name != f"worker:{subject_token(node)}"
        ):
            raise BadInput(f"{path} is the credential of {credential.name}, not of node {node}; check --node")
        if credential.role == "submit-side":
            os.environ.setdefault("REFAB_SUBMIT_SIDE", "true")


def _described(cluster: Path, node: str | None) -> tuple[NodeConfig, Preloads]:
    from refab_devices.images import describe_image
    from refab_jobfiles.cluster import read_cluster

    described = read_cluster(cluster, check_sources=False)
    nodes = {config.name: config for config in described.nodes}
    name = node or (next(iter(nodes)) if len(nodes) == 1 else this_machine())
    if name not in nodes:
        raise BadInput(f"{cluster} has no node {name!r}; give --node one of: {', '.join(nodes) or '(it has none)'}")
    loaded = {device.loaded for device in nodes[name].devices}
    wanted = (image for image in described.images if image.name in loaded)
    return nodes[name], {image.name: (describe_image(image), image.file) for image in wanted}
