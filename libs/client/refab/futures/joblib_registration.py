"""Registers the back end for joblib. joblib is optional, so it is imported only then."""


def register_joblib_backend() -> None:
    """Lets `joblib.parallel_config(backend="refab", **options)` run joblib's tasks as jobs.

    The options are those of `Executor`.
    """
    import joblib

    from refab.futures.joblib_backend import RefabBackend

    joblib.register_parallel_backend("refab", RefabBackend)
