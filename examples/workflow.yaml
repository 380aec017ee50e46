# refab submit examples/workflow.yaml --wait --var text=README.md
variables:
  text: README.md
nodes:
  split:
    command: split -n l/3 -d ${text} part.
  count:
    parents: split
    array: 0-2
    command: wc -w < part.0$REFAB_ARRAY_INDEX > count.$REFAB_ARRAY_INDEX
    retries: 1
  add:
    parents: count
    command: awk '{ words += $1 } END { print words }' count.?
  tidy:
    final: true
    command: rm -f part.0? count.?
