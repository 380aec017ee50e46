"""Who may do what on NATS: credentials, the rights of each role, and the server's configuration."""
