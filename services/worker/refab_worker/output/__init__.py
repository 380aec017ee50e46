"""What leaves the node while a job runs: its output and samples of its usage."""
