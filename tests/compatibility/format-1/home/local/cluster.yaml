images:
- functions:
    gzip: 2
  name: zip
  type: emu
nodes:
- address: n1.example
  cpus: 4
  devices:
  - driver: emulated
    name: fpga0
    type: emu
  gpus:
  - count: 0
  memory: 4294967296B
  name: n1
