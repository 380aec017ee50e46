"""Builds Verilog designs into images, and runs those images in a simulator."""
