// Delays its input by two bytes, through a memory that is too large for an iCE40 HX1K.
module large_memory (
    input wire clk, rst,
    input wire [7:0] s_axis_tdata, input wire s_axis_tvalid, s_axis_tlast, output wire s_axis_tready,
    output reg [7:0] m_axis_tdata, output wire m_axis_tvalid, m_axis_tlast, input wire m_axis_tready
);
    reg [7:0] words[0:12287];
    reg [13:0] position = 1, previous = 0;

    assign s_axis_tready = m_axis_tready;
    assign m_axis_tvalid = s_axis_tvalid;
    assign m_axis_tlast = s_axis_tlast;

    always @(posedge clk)
        if (s_axis_tvalid && s_axis_tready) begin
            words[position] <= s_axis_tdata;
            m_axis_tdata <= words[previous];
            previous <= position;
            position <= position + 2001;
        end
endmodule
