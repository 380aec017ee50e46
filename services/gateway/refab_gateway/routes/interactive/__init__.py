"""The routes that carry bytes between a client and a running job, none of which are recorded."""
