"""Names the services that have a database, for backups and for Compose."""

LEASED_SERVICES = ("scheduler", "inventory", "accelerator", "workflow", "provisioner", "monitor")
"""Each has one leader, which holds a lease, applies events and keeps an outbox. The busiest is first."""

SERVICES = (*LEASED_SERVICES, "gateway")
