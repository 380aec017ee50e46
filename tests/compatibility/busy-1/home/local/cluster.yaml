images:
- functions:
    gzip: 2
  name: zip
  type: emu
- functions:
    blink: 1
  name: design
  type: big
- functions:
    sha256: 1
  name: hash
  type: slow
- functions:
    echo: 1
  name: broken
  type: picky
nodes:
- address: n1.example
  cpus: 16
  devices:
  - driver: emulated
    name: shared
    type: emu
  - driver: emulated
    name: whole
    type: big
  - driver: emulated
    load_time: 0
    name: slow
    type: slow
  - driver: emulated
    name: picky
    reject_images:
    - broken
    type: picky
  - driver: emulated
    name: spare
    type: spare
  disk: 10737418240
  gpus:
  - {}
  memory: 17179869184B
  name: n1
- address: n2.example
  cpus: 1
  disk: 10737418240
  gpus:
  - count: 0
  memory: 2147483648B
  name: n2
