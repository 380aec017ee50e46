"""Does the work of `refab worker`: decides which node this is and how it reaches the bus, and then runs the worker."""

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
from refab_common.system.folders import remove_tree
from refab_common.validation import checked
from refab_ops.local_cluster.plan import this_machine
from refab_ops.node.enrolment import Enrolment, enrol_host, enrol_pilot, enrolled_here
from refab_worker.app import serve
from refab_worker.devices.hardware import Preloads
from refab_worker.node.capacity import given_end, hide_ungranted_gpus
from refab_worker.node.lifetime import LifetimeLimits

_JOIN_NEEDS_BOTH = "--join and REFAB_JOIN_TOKEN go together; `refab nodes join-token` prints a command with both"


def run_worker(
    cluster: Path | None,
    node: str | None,
    size: dict[str, str],
    urls: Sequence[str],
    join_timeout: float,
    end: float | None,
    idle_timeout: float | None,
) -> None:
    """The bus credential is REFAB_NATS_CREDENTIALS, or comes from joining at `urls`, or is left from an earlier join.

    `size` overrides the node's CPUs, memory or GPUs, and `end` is the time by which the worker must have stopped.
    """
    token = os.environ.pop("REFAB_JOIN_TOKEN", "")  # Jobs must not inherit it.
    if token and not urls:
        raise BadInput(_JOIN_NEEDS_BOTH)
    if idle_timeout == 0:
        raise BadInput("--idle-timeout must be above 0")
    settings = from_environment(RuntimeSettings)
    data = settings.data_dir.absolute() if os.environ.get("REFAB_DATA_DIR") else refab_home() / "enrolled"
    has_credential = not urls and settings.nats_credentials is not None
    if not (node or cluster or token or has_credential) and len(enrolled := enrolled_here(data)) == 1:
        node = enrolled[0]
    config, images = _read_node(cluster, node) if cluster else (checked(NodeConfig, name=node or this_machine()), {})
    sized = checked(NodeConfig, name=config.name, **size)
    config = config.model_copy(update={key: getattr(sized, key) for key in size})
    hide_ungranted_gpus()
    with ExitStack() as cleanup:
        if token and not token.startswith("join.."):  # The token names a pilot, whose worker is new each time.
            if not os.environ.get("REFAB_DATA_DIR"):
                data = Path(tempfile.mkdtemp(prefix="refab-worker-"))
                cleanup.callback(remove_tree, data)
            if admission := enrol_pilot(settings.model_copy(update={"data_dir": data}), urls, token, join_timeout):
                config = config.model_copy(update={"name": admission.node, "labels": config.labels | admission.labels})
        elif token:
            enrol_host(settings.model_copy(update={"data_dir": data}), config.name, urls, token, join_timeout)
        folder = data / f"worker.{config.name}"
        if not has_credential and (enrolment := Enrolment.read(folder)):
            # The operator can correct these two, for example after the bus has moved.
            overrides = {name: value for name in ("REFAB_NATS_URL", "REFAB_TLS_CA") if (value := os.environ.get(name))}
            os.environ.update(enrolment.variables(folder) | overrides, REFAB_DATA_DIR=str(data))
            if not os.environ.get("REFAB_GATEWAY_URLS"):
                os.environ["REFAB_GATEWAY_URLS"] = ",".join(enrolment.gateway_urls or urls)
        elif urls:
            raise BadInput(_JOIN_NEEDS_BOTH)
        _check_credential(config.name)
        # `given_end` is when the Slurm job that runs this worker will end, if there is one.
        # A Slurm job's end matters only to a worker that joins. A whole cluster inside such a job ends with it anyway.
        end = min(filter(None, (end, given_end() if urls else None)), default=None)
        if end is not None and end <= time.time():
            raise BadInput("the wall time was over before the worker had started; give it more")
        run_process(partial(serve, config, images, limits=LifetimeLimits.of(time.time(), end, idle_timeout)))


def _check_credential(node: str) -> None:
    """Refuses another node's credential. One with the submit side's role also turns that role on."""
    if path := os.environ.get("REFAB_NATS_CREDENTIALS"):
        credential = Credential.read(Path(path))
        is_of_a_node = credential.role in ("worker", "submit-side", "observer")
        if is_of_a_node and credential.name != f"worker:{subject_token(node)}":
            raise BadInput(f"{path} is the credential of {credential.name}, not of node {node}; check --node")
        if credential.role == "submit-side":
            os.environ.setdefault("REFAB_SUBMIT_SIDE", "true")


def _read_node(cluster: Path, node: str | None) -> tuple[NodeConfig, Preloads]:
    """Returns the node's entry in the cluster file, and the images that its devices start with."""
    from refab_devices.images import describe_image
    from refab_jobfiles.cluster import read_cluster

    cluster_config = read_cluster(cluster, check_sources=False)
    nodes = {config.name: config for config in cluster_config.nodes}
    name = node or (next(iter(nodes)) if len(nodes) == 1 else this_machine())
    if name not in nodes:
        raise BadInput(f"{cluster} has no node {name!r}; give --node one of: {', '.join(nodes) or '(it has none)'}")
    loaded = {device.loaded for device in nodes[name].devices}
    wanted = (image for image in cluster_config.images if image.name in loaded)
    return nodes[name], {image.name: (describe_image(image), image.file) for image in wanted}
