"""What is measured. Each workload checks that its work succeeded, and yields figures."""
