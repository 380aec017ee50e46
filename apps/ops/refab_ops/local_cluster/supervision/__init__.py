"""The supervisor of a local cluster, and the code that starts, inspects and ends its processes."""
