"""Names the services that have a database, for backups and for Compose."""

LEASED_SERVICES = ("scheduler", "inventory", "accelerator", "workflow", "provisioner", "monitor")
"""Each has one leader, which holds a lease, applies events and keeps an outbox. The busiest is first."""

SERVICES = (*LEASED_SERVICES, "gateway")

IDS_PER_SECOND = 10_000
"""More job ids than a scheduler can give out in a second. It bounds how many were used after the backup."""
