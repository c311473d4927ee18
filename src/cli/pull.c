#include "cli/cli.h"

static int run(int argc, char **argv) {
    (void)argc, (void)argv;
    return cli_wrong_call(&cli_pull, "this command is not written yet");
}

const cli_command cli_pull = {"pull", "", "Not written yet", "winnow pull", run};
