// The CRC-32 of a packet, as zlib computes it. The result is four bytes, the most significant first.
module crc32 (
    input  wire       clk,
    input  wire       rst,
    input  wire [7:0] s_axis_tdata,
    input  wire       s_axis_tvalid,
    output wire       s_axis_tready,
    input  wire       s_axis_tlast,
    output wire [7:0] m_axis_tdata,
    output wire       m_axis_tvalid,
    input  wire       m_axis_tready,
    output wire       m_axis_tlast
);
    localparam [31:0] POLYNOMIAL = 32'hEDB88320;

    reg [31:0] remainder;
    reg [2:0] bytes_to_send;

    function [31:0] with_byte(input [31:0] previous, input [7:0] data);
        integer i;
        begin
            with_byte = previous ^ {24'd0, data};
            for (i = 0; i < 8; i = i + 1)
                with_byte = (with_byte >> 1) ^ (with_byte[0] ? POLYNOMIAL : 32'd0);
        end
    endfunction

    assign s_axis_tready = bytes_to_send == 0;
    assign m_axis_tvalid = bytes_to_send != 0;
    assign m_axis_tlast = bytes_to_send == 1;
    assign m_axis_tdata = ~remainder[31:24];

    always @(posedge clk) begin
        if (rst) begin
            remainder <= 32'hFFFFFFFF;
            bytes_to_send <= 0;
        end else if (s_axis_tvalid && s_axis_tready) begin
            remainder <= with_byte(remainder, s_axis_tdata);
            if (s_axis_tlast) bytes_to_send <= 4;
        end else if (m_axis_tvalid && m_axis_tready) begin
            // Shifting in ones leaves the starting value for the next packet.
            remainder <= {remainder[23:0], 8'hFF};
            bytes_to_send <= bytes_to_send - 1;
        end
    end
endmodule
