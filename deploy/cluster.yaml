# The Compose worker: one node with two emulated FPGAs, of which one starts blank.
nodes:
  - name: n1
    cpus: 8
    memory: 8G
    devices:
      - {name: fpga0, driver: emulated, type: emu, loaded: mixed, load_time: 200ms}
      - {name: fpga1, driver: emulated, type: emu, load_time: 200ms}
images:
  - {name: mixed, type: emu, functions: {gzip: 2, sha256: 4}}
