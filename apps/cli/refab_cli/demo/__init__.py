"""The demos, which run a workload on a throwaway cluster and tell what happened from its events."""
