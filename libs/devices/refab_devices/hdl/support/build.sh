# Builds an image from the Verilog sources in the current folder.
#
# Arguments: RECIPE TOP LANGUAGE OUTPUT HDL_FILES INCLUDE_FOLDERS DATA_FILES [NAME TEXT]...
# The three lists have one path on each line. Each NAME and TEXT is a support file.
#
# Each recipe first compiles TOP alone, to learn its ports. wrapper.awk checks them, and writes the module
# refab_design, which has exactly the AXI4-Stream ports. The recipe then builds that module.
set -euf
recipe=$1 top=$2 language=$3 output=$4 hdl_files=$5 include_folders=$6 data_files=$7
shift 7
# An unquoted list is now split at line ends only, and `set -f` keeps wildcards from being expanded.
IFS='
'
# Verilator's makefiles cannot work in a folder whose path has a blank, and TMPDIR may have one.
case ${TMPDIR:-} in *[!A-Za-z0-9_./-]*) export TMPDIR=/tmp ;; esac
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
simulator=$work/.refab-simulator
mkdir "$simulator"
while [ $# -gt 0 ]; do
    printf %s "$2" >"$work/$1"
    shift 2
done

includes=
for folder in $include_folders; do
    # Yosys splits its options at blanks, so a folder with an unusual name is reached through a link.
    case $folder in *[!A-Za-z0-9_./-]*)
        link=$(mktemp -u "$work/include.XXXXXX")
        ln -s "$PWD/$folder" "$link"
        folder=$link
    esac
    includes="$includes$IFS-I$folder"
done

# Reads lines of "DIRECTION WIDTH NAME".
write_wrapper() {
    awk -v top="$top" -f "$work/wrapper.awk" >"$work/wrapper.v"
}

# The data files go into the image, because a simulator runs $readmemh when it starts.
pack_simulator() {
    tar -cf "$work/image" --dereference --hard-dereference --no-unquote $data_files -C "$work" .refab-simulator
}

build_icarus() {
    if [ "$language" = verilog ]; then standard=-g2005; else standard=-g2012; fi
    echo +timescale+1ns/1ps >"$work/options"
    set -- "$standard" -grelative-include -c "$work/options" $includes
    iverilog "$@" -s "$top" -o "$work/ports.vvp" $hdl_files
    awk '/ \.scope / { is_top = /^[^ ]* \.scope module, "[^"]*" "[^"]*" [0-9]+ [0-9]+;/ && index($0, name) }
         is_top && $1 == ".port_info" { gsub(/^"|";$/, "", $5); print tolower(substr($3, 2)), $4, $5 }' \
        name="\"$top\"" "$work/ports.vvp" | write_wrapper
    # The warnings go into the image, because they often explain why a design later hangs or gives unknown values.
    iverilog "$@" -s refab_clock -o "$simulator/icarus" $hdl_files "$work/wrapper.v" "$work/harness.v" "$work/clock.v" \
        2>"$simulator/warnings" || { cat "$simulator/warnings"; exit 1; }
    pack_simulator
}

build_verilator() {
    set -- --cc --no-timing --timescale 1ns/1ps --relative-includes -Wno-fatal -Wno-lint -Wno-style $includes
    verilator "$@" --top-module "$top" --prefix Vports --Mdir "$work/ports" $hdl_files
    # The header declares a port as VL_IN8(&name,7,0), with C++ keywords and double underscores escaped.
    awk -F '[(&,)]+' '/^ *VL_(IN|OUT|INOUT)(8|16|64|W)?\(/ {
        sub(/^__SYM__/, "", $2); gsub(/__05F/, "_", $2)
        print ($1 ~ /INOUT/ ? "inout" : $1 ~ /OUT/ ? "output" : "input"), $3 - $4 + 1, $2
    }' "$work/ports/Vports.h" | write_wrapper
    verilator "$@" --top-module refab_harness --prefix Vharness --Mdir "$work/objects" --exe -o "$simulator/verilator" \
        -LDFLAGS -static-libstdc++ -LDFLAGS -s $hdl_files "$work/wrapper.v" "$work/harness.v" "$work/main.cpp"
    make -s -C "$work/objects" -f Vharness.mk >/dev/null
    pack_simulator
}

place_and_route() {
    nextpnr-ice40 --quiet "--hx$1" --package "$2" --pcf "$work/$1.pcf" --json "$work/design.json" \
        --asc "$work/design.asc" --seed 1 --timing-allow-fail
}

build_ice40() {
    frontend="verilog $(printf '%s ' $includes)"
    if [ "$language" = systemverilog ]; then frontend="$frontend -sv"; fi
    yosys -q -f "$frontend -defer" -p "hierarchy -check -top $top; tee -q -o $work/ports portlist" $hdl_files
    # Yosys lists a port as "input [7:0] name".
    awk '/^(input|output|inout) / {
        split(substr($2, 2), bounds, ":"); span = bounds[1] - bounds[2]
        print $1, (span < 0 ? -span : span) + 1, $3
    }' "$work/ports" | write_wrapper
    yosys -q -f "$frontend -defer" -p "synth_ice40 -top refab_design -json $work/design.json" \
        $hdl_files "$work/wrapper.v"
    # The smaller chip's bitstream is decoded several times faster, so the larger is used only when needed.
    place_and_route 1k tq144 2>/dev/null || place_and_route 8k ct256
    icepack "$work/design.asc" "$work/image"
}

"build_$recipe" >&2
mv "$work/image" "$output"
