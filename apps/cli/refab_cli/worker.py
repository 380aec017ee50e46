"""A worker's start: which node it is, how it reaches the bus, and for how long it stays."""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from refab_cli.local.plan import this_machine
from refab_common.contracts.cluster import NodeConfig
from refab_common.errors import BadInput
from refab_common.runtime.process import run_process
from refab_common.validation import checked
from refab_worker.allotment import given_end, hide_ungranted_gpus
from refab_worker.app import serve
from refab_worker.hardware import Preloads
from refab_worker.tenure import Limits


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
    if bool(urls) != bool(token):
        raise BadInput("--join and REFAB_JOIN_TOKEN go together; `refab pools token` prints a command with both")
    if idle_timeout == 0:
        raise BadInput("--idle-timeout must be above 0")
    config, images = _described(cluster, node) if cluster else (checked(NodeConfig, name=node or this_machine()), {})
    sized = checked(NodeConfig, name=config.name, **size)
    config = config.model_copy(update={key: getattr(sized, key) for key in size})
    hide_ungranted_gpus()
    with ExitStack() as cleanup:
        if urls:
            from refab_cli.joining import join

            os.environ["REFAB_NATS_URL"], admission = join(urls, token, join_timeout)
            if admission:
                config = config.model_copy(update={"name": admission.node, "labels": config.labels | admission.labels})
            if not os.environ.get("REFAB_DATA_DIR"):
                scratch = tempfile.TemporaryDirectory(prefix="refab-worker-", ignore_cleanup_errors=True)
                os.environ["REFAB_DATA_DIR"] = cleanup.enter_context(scratch)
        # A cluster that itself runs in a Slurm job ends with it, and so has nothing to drain for.
        end = min(filter(None, (end, given_end() if urls else None)), default=None)
        if end is not None and end <= time.time():
            raise BadInput("the wall time was over before the worker had started; give it more")
        run_process(partial(serve, config, images, limits=Limits.of(time.time(), end, idle_timeout)))


def _described(cluster: Path, node: str | None) -> tuple[NodeConfig, Preloads]:
    from refab_devices.images import describe_image
    from refab_jobfiles.cluster import read_cluster

    described = read_cluster(cluster)
    nodes = {config.name: config for config in described.nodes}
    name = node or (next(iter(nodes)) if len(nodes) == 1 else this_machine())
    if name not in nodes:
        raise BadInput(f"{cluster} has no node {name!r}; give --node one of: {', '.join(nodes) or '(it has none)'}")
    loaded = {device.loaded for device in nodes[name].devices}
    wanted = (image for image in described.images if image.name in loaded)
    return nodes[name], {image.name: (describe_image(image), image.file) for image in wanted}
