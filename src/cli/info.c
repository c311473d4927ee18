#include "cli/cli.h"

static int run(int argc, char **argv) {
    (void)argc, (void)argv;
    return cli_wrong_call(&cli_info, "this command is not written yet");
}

const cli_command cli_info = {"info", "", "Not written yet", "winnow info", run};
