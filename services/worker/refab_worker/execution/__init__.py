"""The worker's side of its launchers: it starts them, sends them orders and reads their journals."""
