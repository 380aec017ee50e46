# A Snakemake profile: snakemake --profile THIS_FOLDER
# It needs the package snakemake-executor-plugin-cluster-generic, `refab` on the PATH, and a folder that nodes share.
executor: cluster-generic
cluster-generic-submit-cmd: >-
  refab submit --name {rule:q} --cpus {threads} --memory {resources.mem_mb}M --gpus {resources.gpu}
  --time {resources.runtime}m --
cluster-generic-status-cmd: status.py
cluster-generic-cancel-cmd: refab cancel
cluster-generic-cancel-nargs: 1
default-resources:
  mem_mb: 1024
  gpu: 0
  runtime: 10080
jobs: 1000
