// Answers with two bytes: whether s_axis_tvalid was ever low within the packet, and whether m_axis_tready ever was.
module stalls (
    input wire clk, rst,
    input wire [7:0] s_axis_tdata, input wire s_axis_tvalid, s_axis_tlast, output wire s_axis_tready,
    output wire [7:0] m_axis_tdata, output wire m_axis_tvalid, m_axis_tlast, input wire m_axis_tready
);
    reg started, saw_gap, saw_back_pressure;
    reg [1:0] bytes_to_send;

    assign s_axis_tready = bytes_to_send == 0;
    assign m_axis_tvalid = bytes_to_send != 0;
    assign m_axis_tlast = bytes_to_send == 1;
    assign m_axis_tdata = m_axis_tlast ? saw_back_pressure : saw_gap;

    always @(posedge clk)
        if (rst) {started, saw_gap, saw_back_pressure, bytes_to_send} <= 0;
        else if (s_axis_tready) begin
            if (s_axis_tvalid) started <= 1;
            if (started && !s_axis_tvalid) saw_gap <= 1;
            if (started && !m_axis_tready) saw_back_pressure <= 1;
            if (s_axis_tvalid && s_axis_tlast) bytes_to_send <= 2;
        end else if (m_axis_tready) bytes_to_send <= bytes_to_send - 1;
endmodule
