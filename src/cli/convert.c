#include "cli/cli.h"

static int run(int argc, char **argv) {
    (void)argc, (void)argv;
    return cli_wrong_call(&cli_convert, "this command is not written yet");
}

const cli_command cli_convert = {"convert", "", "Not written yet", "winnow convert", run};
