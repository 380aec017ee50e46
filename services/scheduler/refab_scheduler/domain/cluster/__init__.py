"""What the scheduler knows about the cluster: nodes, images, namespaces and reserved regions."""
