// Sends one packet through refab_design, and reports the packet that comes out.
//
// It reads raw bytes from the file +input=PATH. To the file +report=PATH it writes two hex digits for each output
// byte, a blank every 256 cycles to show that time advances, and at the end a line "!OUTCOME BYTES_ACCEPTED".
// The design's own $display goes to stdout, so it cannot mix with the report.
`timescale 1ns / 1ps
module refab_harness (input wire clk);
    localparam RESET_CYCLES = 16;
    localparam CYCLES_AFTER_PACKET = 256;  // How long to watch for output that follows m_axis_tlast.
    localparam END_OF_FILE = -1;

    reg rst = 1;
    reg [7:0] s_data = 0;
    reg s_valid = 0, s_last = 0, m_ready = 0;
    wire [7:0] m_data;
    wire s_ready, m_valid, m_last;

    refab_design wrapper (
        .clk(clk), .rst(rst),
        .s_axis_tdata(s_data), .s_axis_tvalid(s_valid), .s_axis_tready(s_ready), .s_axis_tlast(s_last),
        .m_axis_tdata(m_data), .m_axis_tvalid(m_valid), .m_axis_tready(m_ready), .m_axis_tlast(m_last)
    );

    reg [8*64-1:0] path;
    // Without the annotation, version 5.006 of Verilator forgets a descriptor that only $fgetc uses.
    integer input_file /* verilator public_flat_rd */;
    integer report_file, next_byte;
    reg [63:0] max_idle_cycles, max_output_bytes;
    reg [63:0] cycle = 0, idle_cycles = 0, bytes_accepted = 0, bytes_since_input = 0;
    reg input_ended = 0, output_ended = 0, finished = 0;
    reg [31:0] noise = 1;

    initial begin
        if ($value$plusargs("input=%s", path)) input_file = $fopen(path, "rb");
        if ($value$plusargs("report=%s", path)) report_file = $fopen(path, "w");
        if (!$value$plusargs("max_idle_cycles=%d", max_idle_cycles)) $finish;
        if (!$value$plusargs("max_output_bytes=%d", max_output_bytes)) $finish;
        next_byte = $fgetc(input_file);
    end

    task finish(input [8*24-1:0] outcome);
        if (!finished) begin
            finished = 1;
            $fflush;  // What the design printed must arrive before the outcome.
            $fwrite(report_file, "!%0s %0d\n", outcome, bytes_accepted);
            $fflush(report_file);
            $finish;
        end
    endtask

    // Both sides pause on about one cycle in eight, in a pattern that is the same on every run. In every 1024
    // cycles each side also pauses for 32 in a row, which fills or drains a short pipeline.
    wire pause_input = noise[31:29] == 0 || cycle[9:5] == 20;
    wire pause_output = noise[28:26] == 0 || cycle[9:5] == 4;

    always @(posedge clk) if (!finished) begin
        cycle <= cycle + 1;
        noise <= noise * 1664525 + 1013904223;
        if (cycle[7:0] == 0) begin
            $fflush;
            $fwrite(report_file, " ");
            $fflush(report_file);
        end

        if (rst) rst <= cycle < RESET_CYCLES;
        else begin
            idle_cycles = idle_cycles + 1;

            if (s_valid && s_ready === 1'b1) begin
                idle_cycles = 0;
                bytes_since_input = 0;
                bytes_accepted = bytes_accepted + 1;
                input_ended = s_last;
            end
            // A byte that has been offered stays on the bus until the design accepts it.
            if (!s_valid || s_ready === 1'b1) begin
                if (next_byte == END_OF_FILE || pause_input) s_valid <= 0;
                else begin
                    s_valid <= 1;
                    s_data <= next_byte[7:0];
                    next_byte = $fgetc(input_file);
                    s_last <= next_byte == END_OF_FILE;
                end
            end

            m_ready <= !pause_output;
            if (m_ready && m_valid === 1'b1) begin
                idle_cycles = 0;
                bytes_since_input = bytes_since_input + 1;
                if (output_ended) finish("second-packet");
                else if (^{m_data, m_last} === 1'bx) finish("unknown-data");
                else if (bytes_since_input > max_output_bytes) finish("endless-output");
                else $fwrite(report_file, "%h", m_data);
                output_ended = m_last;
            end

            if (^{m_valid, s_valid && s_ready} === 1'bx) finish("unknown-handshake");
            else if (input_ended && output_ended) begin
                if (idle_cycles >= CYCLES_AFTER_PACKET) finish("done");
            end else if (idle_cycles >= max_idle_cycles) begin
                if (input_ended) finish("output-stalled");
                else finish("input-stalled");
            end
        end
    end
endmodule
