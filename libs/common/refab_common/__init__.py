"""What Refab's services, workers and clients share: the contracts, the service runtime and small helpers."""
