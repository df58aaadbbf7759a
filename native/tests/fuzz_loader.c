// A libFuzzer target. It opens damaged copies of real files, and runs those that the loader accepts.

#include "../src/format.h"

#include <llmc.h>

#include <stdlib.h>
#include <string.h>

enum { TOKENS = 5 };

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

// Most of a file is weights, whose values cannot matter. So this changes one word of the tables, or the file's length.
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
    file_header header;
    if (size < sizeof header || rand_r(&seed) % 32 == 0)
        return LLVMFuzzerMutate(data, size, most);
    memcpy(&header, data, sizeof header);
    if (rand_r(&seed) % 32 == 0) {
        header.size = size -= (size_t)rand_r(&seed) % (size - sizeof header + 1) >> rand_r(&seed) % 16;
        memcpy(data, &header, sizeof header);
        return size;
    }
    uint64_t tables = sizeof header + (uint64_t)header.states * sizeof(state_entry);
    if (rand_r(&seed) % 4)
        tables += (uint64_t)header.programs * sizeof(program_entry) + (uint64_t)header.ops * sizeof(op);
    uint8_t *place = data + (uint64_t)rand_r(&seed) % ((tables < size ? tables : size) / 4) * 4;
    uint32_t word, noise = (uint32_t)rand_r(&seed);
    memcpy(&word, place, sizeof word);
    const uint32_t choices[] = {word + 1, word - 1,   word * 2,    word / 2,         word + LANES,
                                0,        noise % 20, noise % 400, 1u << noise % 32, UINT32_MAX - noise % 3};
    memcpy(place, &choices[(size_t)rand_r(&seed) % (sizeof choices / sizeof *choices)], sizeof word);
    return size;
}

static void use(llmc_model *model, size_t seed) {
    const llmc_info *info = llmc_describe(model);
    int32_t tokens[TOKENS] = {0, (int32_t)info->vocabulary - 1, (int32_t)(seed % info->vocabulary)};
    float *logits = malloc(2 * sizeof(float) * info->logits);
    llmc_expect_length(model, seed % 2 ? info->context : 0);
    llmc_step(model, tokens, TOKENS, 2, logits);
    for (size_t left = seed % 8 ? 0 : 8; left; left--) // sometimes to the end of a short context
        llmc_step(model, tokens, TOKENS, 0, NULL);
    llmc_step(model, tokens + 1, 1, 1, logits);
    size_t size = llmc_snapshot_size(model, LLMC_EVERYTHING, llmc_position(model));
    uint8_t *snapshot = malloc(size + 1);
    if (llmc_save(model, LLMC_EVERYTHING, llmc_position(model), snapshot, size) == LLMC_OK) {
        snapshot[seed / 8 % (size < 48 ? size : 48)] ^= (uint8_t)(1u << seed % 7);
        llmc_restore(model, snapshot, size);
        llmc_step(model, tokens, 1, 1, logits);
    }
    free(snapshot);
    free(logits);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    size_t seed = 0;
    for (size_t index = 0; index < size && index < 16384; index += 4)
        seed = seed * 31 + data[index];
    llmc_model *model;
    if (llmc_open_memory(data, size, &(llmc_options){.threads = 1, .max_memory = 16 << 20}, &model) == LLMC_OK) {
        use(model, seed);
        llmc_close(model);
    }
    return 0;
}
