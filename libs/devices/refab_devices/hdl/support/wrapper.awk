# Reads the ports of the module `top` as lines of "DIRECTION WIDTH NAME", and checks its AXI4-Stream ports.
# Prints the module refab_design, which has only those ports, and ties the other inputs of `top` low.
function expect(direction, width, name) {
    names[++count] = name
    expected[name] = describe(direction, width)
    declaration[name] = direction " wire " (width > 1 ? "[" (width - 1) ":0] " : "") name
}
function describe(direction, width) {
    return "an " direction " of " width (width == 1 ? " bit" : " bits")
}
BEGIN {
    expect("input", 1, "clk"); expect("input", 1, "rst")
    expect("input", 8, "s_axis_tdata"); expect("input", 1, "s_axis_tvalid")
    expect("output", 1, "s_axis_tready"); expect("input", 1, "s_axis_tlast")
    expect("output", 8, "m_axis_tdata"); expect("output", 1, "m_axis_tvalid")
    expect("input", 1, "m_axis_tready"); expect("output", 1, "m_axis_tlast")
}
{
    found[$3] = describe($1, $2)
    if ($3 in expected) connection = $3
    else connection = ($1 == "input") ? $2 "'d0" : ""
    connections = connections (NR > 1 ? ",\n" : "") "    .\\" $3 " (" connection ")"
}
END {
    for (i = 1; i <= count; i++) {
        name = names[i]
        if (!(name in found)) missing = missing (missing ? ", " : "") name
        else if (found[name] != expected[name])
            problems = problems "; " name " must be " expected[name] ", but is " found[name]
    }
    if (missing) problems = "; it lacks " missing problems
    if (problems) {
        print "error: module " top " does not have the AXI4-Stream ports that Refab needs:" substr(problems, 2) | "cat >&2"
        exit 1
    }
    print "`timescale 1ns / 1ps\nmodule refab_design ("
    for (i = 1; i <= count; i++) print "    " declaration[names[i]] (i < count ? "," : "")
    print ");\n" top " top (\n" connections "\n);\nendmodule"
}
