// write_logits MODEL KERNELS OUTPUT STEP ID...
// Writes every token's logits as float32, for builds that Python cannot load, such as one for Arm under an emulator.

#include <llmc.h>

#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    llmc_model *model = NULL;
    if (argc < 6 || llmc_open(argv[1], &(llmc_options){.kernels = argv[2], .threads = 2}, &model)) {
        fprintf(stderr, "%s\n", argc < 6 ? "Too few arguments." : llmc_last_error());
        return 1;
    }
    size_t count = (size_t)argc - 5, step = (size_t)atoi(argv[4]), row = llmc_describe(model)->logits;
    int32_t *tokens = malloc(count * sizeof *tokens);
    float *logits = malloc(count * row * sizeof *logits);
    for (size_t index = 0; index < count; index++)
        tokens[index] = atoi(argv[5 + index]);
    llmc_expect_length(model, count);
    for (size_t fed = 0; fed < count; fed += step) {
        size_t now = count - fed < step ? count - fed : step;
        if (llmc_step(model, tokens + fed, now, now, logits + fed * row)) {
            fprintf(stderr, "%s\n", llmc_last_error());
            return 1;
        }
    }
    FILE *output = fopen(argv[3], "wb");
    int failed = !output || fwrite(logits, row * sizeof *logits, count, output) != count || fclose(output);
    free(logits);
    free(tokens);
    llmc_close(model);
    return failed;
}
