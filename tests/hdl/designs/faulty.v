// Echoes its input, until a capital letter makes it misbehave in the way that the letter chooses.
module faulty (
    input wire clk, rst,
    input wire [7:0] s_axis_tdata, input wire s_axis_tvalid, s_axis_tlast, output wire s_axis_tready,
    output wire [7:0] m_axis_tdata, output wire m_axis_tvalid, m_axis_tlast, input wire m_axis_tready
);
    reg [7:0] fault;
    reg spinning = 0;
    integer file;

    assign s_axis_tready = m_axis_tready && fault != "H";
    assign m_axis_tvalid = fault == "E" || (s_axis_tvalid && fault != "H");
    assign m_axis_tlast = fault == "T" || (s_axis_tlast && fault != "L" && fault != "E");
    assign m_axis_tdata = fault == "X" ? 8'bx : s_axis_tdata;

    always @(posedge clk)
        if (rst) fault <= 0;
        else if (s_axis_tvalid && s_axis_tready) begin
            $display("saw %0d !done 1", s_axis_tdata);
            if (s_axis_tdata >= "A" && s_axis_tdata <= "Z") fault <= s_axis_tdata;
            if (s_axis_tdata == "F") $finish;
            if (s_axis_tdata == "S") $stop;
            if (s_axis_tdata == "Z") while (fault != "Z") spinning = !spinning;
            if (s_axis_tdata == "W") begin
                file = $fopen("left-behind", "r");
                if (file != 0) $finish;
                file = $fopen("left-behind", "w");
                if (file == 0) $finish;
            end
        end
endmodule
