# refab up --detach --cluster examples/cluster.yaml
nodes:
  - name: n1
    cpus: 8 # Sizes may overstate the machine.
    memory: 16G
    labels: {zone: a}
    devices:
      - {name: fpga0, driver: emulated, type: emu, load_time: 200ms} # Blank until a job needs a function.
images:
  - {name: mixed, type: emu, functions: {gzip: 2, sha256: 4}}
