"""What the client and the services both need in order to build and check a submitted job or workflow."""
