#include <stdio.h>
#include <sys/stat.h>

#include "base/buffer.h"
#include "cli/cli.h"
#include "convert/convert.h"

static int run(int argc, char **argv) {
    static const wn_type types[] = {WN_Q8_0, WN_BF16, WN_F16, WN_F32, WN_Q4_0};
    const char *folder = "", *path = "";
    int choice = 0;
    const cli_flag flags[] = {
        {"DIR", 0, CLI_TEXT, &folder, NULL, "a folder with config.json, tokenizer.json and safetensors files", 0, 0},
        {"OUT.gguf", 0, CLI_TEXT, &path, NULL, "the file to write", 0, 0},
        {"--type", 0, CLI_CHOICE, &choice, "q8_0|bf16|f16|f32|q4_0", "of the large matrices (default: q8_0)", 0, 0},
        {0},
    };
    cli_parse(&cli_convert, argc, argv, flags, NULL);

    /* A slip of tab completion must not cost the checkpoint. */
    struct stat status;
    if (!wn_ends_with(path, ".gguf") && stat(path, &status) == 0 && S_ISREG(status.st_mode))
        return cli_wrong_call(&cli_convert, "%s exists, and only a .gguf file is replaced", path);

    winnow_error error;
    cli_catch_interrupt();
    if (!wn_convert(folder, path, types[choice], cli_monitor(), &error)) return cli_fail(&error);
    if (stat(path, &status) == 0 && S_ISREG(status.st_mode))
        fprintf(stderr, "wrote %s (%s)\n", path, wn_size((uint64_t)status.st_size).text);
    return CLI_OK;
}

const cli_command cli_convert = {"convert", "DIR OUT.gguf [--type TYPE]", "Convert a safetensors checkpoint to GGUF",
                                 "winnow convert SmolLM2-135M-Instruct smollm2.gguf --type q8_0", run};
