// Encodes a packet as Base64, with padding and without line breaks.
// It collects up to three bytes, and holds s_axis_tready low while it sends their four characters.
module base64 (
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
    reg [23:0] group;
    reg [1:0] bytes_collected;
    reg [1:0] characters_sent;
    reg sending;
    reg is_last_group;

    function [7:0] character(input [7:0] value);
        if (value < 26) character = "A" + value;
        else if (value < 52) character = "a" + (value - 8'd26);
        else if (value < 62) character = "0" + (value - 8'd52);
        else character = value == 62 ? "+" : "/";
    endfunction

    assign s_axis_tready = !sending;
    assign m_axis_tvalid = sending;
    assign m_axis_tlast = is_last_group && characters_sent == 3;
    // A group of n bytes gives n + 1 characters, and the rest of the four is padding.
    assign m_axis_tdata = characters_sent > bytes_collected ? "=" : character({2'b00, group[23:18]});

    always @(posedge clk) begin
        if (rst) begin
            bytes_collected <= 0;
            characters_sent <= 0;
            sending <= 0;
        end else if (s_axis_tvalid && s_axis_tready) begin
            case (bytes_collected)
                0: group <= {s_axis_tdata, 16'd0};
                1: group[15:8] <= s_axis_tdata;
                default: group[7:0] <= s_axis_tdata;
            endcase
            bytes_collected <= bytes_collected + 1;
            sending <= bytes_collected == 2 || s_axis_tlast;
            is_last_group <= s_axis_tlast;
        end else if (m_axis_tvalid && m_axis_tready) begin
            group <= group << 6;
            characters_sent <= characters_sent + 1;
            if (characters_sent == 3) begin
                bytes_collected <= 0;
                sending <= 0;
            end
        end
    end
endmodule
