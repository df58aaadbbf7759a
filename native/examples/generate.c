// Continues a prompt greedily: generate out/native/model.llmc NEW_TOKENS ID...
// It takes and prints token ids. An app gets them from the bundle's tokenizer.json.

#include <llmc.h>

#include <stdio.h>
#include <stdlib.h>

static void check(llmc_status status) {
    if (status != LLMC_OK) {
        fprintf(stderr, "%s\n", llmc_last_error());
        exit(1);
    }
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fprintf(stderr, "usage: %s MODEL NEW_TOKENS ID...\n", argv[0]);
        return 2;
    }
    llmc_model *model;
    check(llmc_open(argv[1], NULL, &model));
    size_t count = (size_t)argc - 3, choices = llmc_describe(model)->logits;
    int32_t *tokens = malloc(count * sizeof *tokens);
    float *logits = malloc(choices * sizeof *logits);
    if (!tokens || !logits)
        return 1;
    for (size_t index = 0; index < count; index++)
        tokens[index] = atoi(argv[3 + index]);

    llmc_expect_length(model, count + (size_t)atoi(argv[2]));
    for (int left = atoi(argv[2]); left > 0; left--, count = 1) {
        check(llmc_step(model, tokens, count, 1, logits));
        tokens[0] = 0;
        for (size_t token = 1; token < choices; token++)
            if (logits[token] > logits[tokens[0]])
                tokens[0] = (int32_t)token;
        printf("%d\n", (int)tokens[0]);
    }
    free(logits);
    free(tokens);
    llmc_close(model);
    return 0;
}
