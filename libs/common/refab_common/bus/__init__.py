"""Everything that speaks to NATS: the wire format, connections, streams, requests, credentials and permissions."""
