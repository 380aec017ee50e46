"""Drives FPGA cards, finds GPUs and reads image files. The README beside this package has a map."""
