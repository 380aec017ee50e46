# From this folder: refab submit job.yaml --wait
name: checksum
command: [python3, checksum.py, cluster.yaml]
function: sha256
memory: 256M
time: 5m
retries: 1
