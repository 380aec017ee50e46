# A Snakemake profile: snakemake --profile THIS_FOLDER
# It needs the package snakemake-executor-plugin-cluster-generic, `refab` on the PATH, and a folder that nodes share.
executor: cluster-generic
cluster-generic-submit-cmd: submit.py
cluster-generic-status-cmd: status.py
cluster-generic-cancel-cmd: cancel.py
default-resources:
  mem_mb: 1024
  gpu: 0
jobs: 1000
