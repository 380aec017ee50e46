nodes:
  - name: n1
    cpus: 16
    memory: 16G
    devices: &five_blank_fpgas
      - {name: fpga0, driver: emulated, type: emu, load_time: 300ms}
      - {name: fpga1, driver: emulated, type: emu, load_time: 300ms}
      - {name: fpga2, driver: emulated, type: emu, load_time: 300ms}
      - {name: fpga3, driver: emulated, type: emu, load_time: 300ms}
      - {name: fpga4, driver: emulated, type: emu, load_time: 300ms}
  - name: n2
    cpus: 16
    memory: 16G
    devices: *five_blank_fpgas
images:
  - {name: mixed, type: emu, functions: {gzip: 2, sha256: 4}}
