// The iCE40's block RAM, which icebox_vlog leaves as a cell: 256 words of 16 bits.
//
// In mode m, a port is 16 >> m bits wide. A word then consists of groups of 1 << m bits. The address bits above the
// eighth choose one bit of each group, and one data pin serves each group.
// The output starts at zero. In Yosys's model it starts unknown, which spreads through a netlist of look-up tables.
`timescale 1ns / 1ps
module SB_RAM40_4K #(
    parameter READ_MODE = 0, WRITE_MODE = 0,
    parameter [255:0] INIT_0 = 0, INIT_1 = 0, INIT_2 = 0, INIT_3 = 0, INIT_4 = 0, INIT_5 = 0, INIT_6 = 0, INIT_7 = 0,
    parameter [255:0] INIT_8 = 0, INIT_9 = 0, INIT_A = 0, INIT_B = 0, INIT_C = 0, INIT_D = 0, INIT_E = 0, INIT_F = 0
) (
    input wire RCLK, RCLKE, RE, WCLK, WCLKE, WE,
    input wire [10:0] RADDR, WADDR,
    input wire [15:0] MASK, WDATA,
    output reg [15:0] RDATA = 0
);
    localparam READ_GROUP = 1 << READ_MODE, WRITE_GROUP = 1 << WRITE_MODE;
    localparam READ_PIN = (READ_GROUP - 1) / 2, WRITE_PIN = (WRITE_GROUP - 1) / 2;
    localparam [4095:0] INIT = {
        INIT_F, INIT_E, INIT_D, INIT_C, INIT_B, INIT_A, INIT_9, INIT_8,
        INIT_7, INIT_6, INIT_5, INIT_4, INIT_3, INIT_2, INIT_1, INIT_0
    };

    reg [15:0] words[0:255];
    integer i, r, w;

    initial for (i = 0; i < 256; i = i + 1) words[i] = INIT[16*i+:16];

    always @(posedge RCLK)
        if (RCLKE && RE)
            for (r = 0; r < 16; r = r + READ_GROUP)
                RDATA[r+READ_PIN] <= words[RADDR[7:0]][r+RADDR[10:8]%READ_GROUP];

    always @(posedge WCLK)
        if (WCLKE && WE)
            for (w = 0; w < 16; w = w + WRITE_GROUP)
                if (WRITE_MODE != 0 || !MASK[w]) words[WADDR[7:0]][w+WADDR[10:8]%WRITE_GROUP] <= WDATA[w+WRITE_PIN];
endmodule
