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
# The name under which Refab knows a port. The AXI specification calls the clock ACLK and the reset ARESETn, and
# designs often put an interface's name before these, as in S_AXIS_ACLK.
function usual_name(port) {
    if (port in expected) return port
    port = tolower(port)
    if (port ~ /(^|_)aclk$/) port = "clk"
    if (port ~ /(^|_)aresetn$/) port = "rst"
    return (port in declared) ? "" : port  # A port that has the usual name itself comes first.
}
{
    directions[NR] = $1; widths[NR] = $2; ports[NR] = $3
    declared[$3]
}
END {
    for (i = 1; i <= NR; i++) {
        name = usual_name(ports[i])
        found[name] = describe(directions[i], widths[i])
        if (name in expected) connection = (tolower(ports[i]) ~ /aresetn$/ ? "!" : "") name
        else connection = (directions[i] == "input") ? widths[i] "'d0" : ""
        connections = connections (i > 1 ? ",\n" : "") "    .\\" ports[i] " (" connection ")"
    }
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
