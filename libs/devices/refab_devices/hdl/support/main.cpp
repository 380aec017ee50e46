// The main program under Verilator. It drives the clock of harness.v until the simulation finishes.
#include "Vharness.h"
#include "verilated.h"

int main(int argc, char** argv) {
    VerilatedContext context;
    context.threads(1);  // The simulator is not allowed to start threads or processes.
    context.commandArgs(argc, argv);
    Vharness harness(&context);
    for (harness.clk = 0; !context.gotFinish(); harness.clk = !harness.clk) {
        harness.eval();
        context.timeInc(500000);
    }
    harness.final();
}
