# refab up --detach --cluster examples/hdl/cluster.yaml
# The device has one region and there are two designs, so each replaces the other.
nodes:
  - name: n1
    cpus: 2 # Sizes may overstate the machine.
    memory: 4G
    devices:
      - {name: sim0, driver: simulated, type: sim}
images:
  - name: crc
    type: sim
    functions: {crc32: 1}
    build: {recipe: ice40, sources: [crc32.v], top: crc32} # A real iCE40 bitstream.
  - name: base64
    type: sim
    functions: {base64: 1}
    build: {recipe: icarus, sources: [base64.v], top: base64}
