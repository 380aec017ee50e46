"""What leaves the node while a job runs: its output, its terminal and samples of its usage."""
