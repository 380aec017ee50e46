"""A back end for joblib, with which scikit-learn's `n_jobs` runs on the cluster. It needs joblib 1.5 or later."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from refab.client import Client
from refab.futures.executor import Executor


class RefabBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """A back end that runs each of joblib's batches of tasks as one call of an `Executor`."""

    default_n_jobs = -1
    supports_retrieve_callback = True
    MIN_IDEAL_BATCH_DURATION = 0.5
    MAX_IDEAL_BATCH_DURATION = 5.0

    def __init__(self, nesting_level: int | None = None, client: Client | None = None, **options: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        self._client = client or Client()
        self._cpus = float(options.get("cpus") or 1)
        self._executor = Executor(self._client, **{"name": "joblib"} | options)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """-1 is as many calls as the cluster's CPUs allow, but at least 2, since joblib runs 1 in this process."""
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        slots = sum(int(node.cpus.total // self._cpus) for node in self._client.nodes())
        return max(2, slots + 1 + (n_jobs or -1))

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], object] | None = None) -> Future[Any]:
        future: Future[Any]
        try:
            future = self._executor.submit(func)
        except Exception as error:  # joblib also submits from callbacks, where an exception would be lost.
            future = Future()
            future.set_exception(error)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._executor.cancel_all()
