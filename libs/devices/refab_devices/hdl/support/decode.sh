# Reads an iCE40 bitstream on stdin, decodes it to a netlist, and writes an Icarus simulation of it to stdout.
# The argument is the folder that holds the support files.
set -eu
support=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

iceunpack >design.asc
chip=$(sed -n 's/^\.device //p' design.asc)
case $chip in
    1k) package=tq144 ;;
    8k) package=ct256 ;;
    *) echo "it is for an iCE40 $chip, and only the 1k and 8k chips are simulated" >&2; exit 1 ;;
esac
icebox_vlog -s -c -n refab_design -d "$package" -p "$support/$chip.pcf" design.asc >decoded.v
# A block RAM that is clocked on the falling edge becomes an ordinary one with an inverted clock.
sed -E 's/^SB_RAM40_4K[NRW]+ /SB_RAM40_4K /; s/\.([RW]CLK)N\(/.\1(~/' decoded.v >netlist.v
iverilog -s refab_clock -o simulation "$support/clock.v" "$support/harness.v" "$support/block_ram.v" netlist.v >&2
cat simulation
