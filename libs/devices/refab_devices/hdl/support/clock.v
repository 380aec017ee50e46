// The top module under Icarus Verilog. The period is long, so that delays such as `q <= #1 d` fit within it.
`timescale 1ns / 1ps
module refab_clock;
    reg clk = 0;
    always #500 clk = !clk;
    refab_harness harness (.clk(clk));
endmodule
