"""The parts of `scontrol`."""
