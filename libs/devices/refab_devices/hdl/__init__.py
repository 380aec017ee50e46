"""Building Verilog designs into images, and running those images in a simulator."""
