"""`make chaos`: seeded faults on a real cluster under load, and a checker of what Refab promises."""
