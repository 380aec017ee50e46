"""`refab demo`: a workload on a throwaway cluster, and its story."""
