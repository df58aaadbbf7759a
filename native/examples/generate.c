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
    size_t length = (size_t)argc - 3, choices = llmc_describe(model)->logits;
    int32_t *tokens = malloc((length + llmc_describe(model)->context) * sizeof *tokens);
    float *logits = malloc(choices * sizeof *logits);
    if (!tokens || !logits)
        return 1;
    for (size_t index = 0; index < length; index++)
        tokens[index] = atoi(argv[3 + index]);

    for (int left = atoi(argv[2]); left > 0; left--) {
        llmc_expect_length(model, length); // a LongRoPE model starts again when the text passes its switch
        size_t known = llmc_position(model), best = 0;
        check(llmc_step(model, tokens + known, length - known, 1, logits));
        for (size_t token = 1; token < choices; token++)
            if (logits[token] > logits[best])
                best = token;
        tokens[length++] = (int32_t)best;
        printf("%d\n", (int)best);
    }
    free(logits);
    free(tokens);
    llmc_close(model);
    return 0;
}
