# Try it: refab simulate --jobs LOG --policy default --policy examples/policy.yaml
extends: default
plugins:
  spread:
  descheduler: {after: 5m}
  node-cap: {jobs: 32}
  fair-share: {half_life: 7d, shares: {ann: 2}}
disable: [preemption]
order:
  filter: [node-ready, taints, ...]
weights: {spread: 5}
