"""What operators do to an installation: start a local cluster, deploy with Compose, back up, and diagnose."""
