"""The models that only the HTTP API has. The gateway and its clients share them, and none is sent on the bus."""
