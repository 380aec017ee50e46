"""Reading the event streams, and filtering and summarising their events."""
