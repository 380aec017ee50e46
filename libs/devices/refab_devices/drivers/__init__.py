"""The built-in drivers. Each is registered in the entry-point group `refab.drivers`."""
