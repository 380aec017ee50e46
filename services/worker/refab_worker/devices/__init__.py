"""The node's GPUs and FPGAs: finding them, loading images, checking their health and handing them to jobs."""
