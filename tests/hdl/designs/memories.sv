// Each output byte is the exclusive or of a table's entry for the input byte, and of the input bytes that came 255,
// 511, 1023 and 2047 earlier, cut to 8, 8, 4 and 2 bits. On an iCE40, that uses block RAM in each of its four widths.
`include "table.svh"
module memories (
    input wire clk, rst,
    input wire [7:0] s_axis_tdata, input wire s_axis_tvalid, s_axis_tlast, output wire s_axis_tready,
    output wire [7:0] m_axis_tdata, output wire m_axis_tvalid, m_axis_tlast, input wire m_axis_tready,
    input wire [39:0] other__input, output wire other_output
);
    logic [7:0] entries[0:255];
    logic [7:0] entry;
    logic valid, last;
    wire step = s_axis_tvalid && s_axis_tready;
    wire [15:0] wide;
    wire [7:0] eight;
    wire [3:0] four;
    wire [1:0] two;

    initial $readmemh(`TABLE_FILE, entries);

    delay #(16, 8) delay16 (clk, step, {s_axis_tdata, ~s_axis_tdata}, wide);
    delay #(8, 9) delay8 (clk, step, s_axis_tdata, eight);
    delay #(4, 10) delay4 (clk, step, s_axis_tdata[3:0], four);
    delay #(2, 11) delay2 (clk, step, s_axis_tdata[1:0], two);

    assign s_axis_tready = !valid || m_axis_tready;
    assign m_axis_tvalid = valid;
    assign m_axis_tlast = last;
    assign m_axis_tdata = entry ^ wide[15:8] ^ (wide[7:0] & wide[15:8]) ^ eight ^ four ^ two ^ other__input[39:32];
    assign other_output = 1;

    always @(posedge clk) begin
        if (step) entry <= #1 entries[s_axis_tdata];
        if (step) last <= s_axis_tlast;
        valid <= !rst && (step || !s_axis_tready);
    end
endmodule

module delay #(parameter WIDTH = 8, parameter ADDRESS_BITS = 8) (
    input wire clk, step, input wire [WIDTH-1:0] in, output logic [WIDTH-1:0] out
);
    logic [WIDTH-1:0] words[0:2**ADDRESS_BITS-1];
    logic [ADDRESS_BITS-1:0] position = 0;
    wire [ADDRESS_BITS-1:0] oldest = position + 1;

    initial for (int i = 0; i < 2 ** ADDRESS_BITS; i++) words[i] = 0;

    always @(posedge clk)
        if (step) begin
            words[position] <= in;
            out <= words[oldest];
            position <= oldest;
        end
endmodule
