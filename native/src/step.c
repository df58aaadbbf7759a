// Feeds tokens, and keeps track of which positions each state holds.

#include "ops/matrix.h"
#include "platform.h"

#include <math.h>

size_t llmc_position(const llmc_model *model) { return model->position; }

static bool can_resume(const state *kept, size_t position) {
    if (kept->entry.kind == STATE_RECURRENT)
        return position == kept->end;
    return position <= kept->end && window_start(position, kept->entry.window) >= kept->first;
}

bool llmc_can_go_back(const llmc_model *model, llmc_parts parts, size_t position) {
    if (position > model->position)
        return false;
    for (size_t index = 0; position && index < model->header.states; index++) {
        const state *kept = &model->states[index];
        if (parts & part_of(&kept->entry) && !can_resume(kept, position))
            return false;
    }
    return true;
}

static llmc_status check_resumable(const llmc_model *model, size_t position) {
    if (llmc_can_go_back(model, LLMC_EVERYTHING, position))
        return LLMC_OK;
    return fail(LLMC_CANNOT_RESUME,
                "The state does not hold what a step from position %llu needs. Restore a snapshot, or go back to 0.",
                (unsigned long long)position);
}

llmc_status llmc_go_back(llmc_model *model, size_t position) {
    llmc_status status = check_resumable(model, position);
    if (status)
        return status;
    model->position = position;
    for (size_t index = 0; index < model->header.states; index++) {
        state *kept = &model->states[index];
        kept->end = position;
        kept->first = position ? kept->first : 0;
    }
    return LLMC_OK;
}

void llmc_expect_length(llmc_model *model, size_t tokens) {
    bool is_long = model->header.position_switch && tokens > model->header.position_switch;
    if (is_long != model->is_long)
        llmc_go_back(model, 0);
    model->is_long = is_long;
}

llmc_status llmc_use_adapter(llmc_model *model, const char *name) {
    uint32_t program = name ? 1 : 0;
    while (name && program < model->header.programs && strcmp(name, model->programs[program].name))
        program++;
    if (program == model->header.programs)
        return fail(LLMC_BAD_ARGUMENT, "The model has no adapter named %s. `llmc inspect` lists its adapters.", name);
    if (program != model->program)
        llmc_go_back(model, 0);
    model->program = program;
    return LLMC_OK;
}

// Tells the threads of the first matrix from op `index` on, and returns its op's index.
static size_t expect_matrix(const llmc_model *model, const op *ops, size_t index, size_t count) {
    while (index < count && ops[index].kind != OP_LINEAR)
        index++;
    const matrix *next = index < count ? &ops[index].matrix : NULL;
    if (next && next->experts == 1)
        pool_expect(model->pool, model->file + next->offset, (size_t)(panels_of(next) * panel_bytes(next)));
    else
        pool_expect(model->pool, NULL, 0);
    return index;
}

static void run_ops(llmc_model *model, step *now) {
    const program_entry *program = &model->programs[model->program];
    const op *ops = &model->ops[program->first_op];
    for (size_t index = 0, expected = 0; index < program->ops; index++) {
        const op *next = &ops[index];
        if (index == expected)
            expected = expect_matrix(model, ops, index + 1, program->ops);
        // The weights have pushed the list of ops out of the processor's cache since the last step.
        for (size_t offset = 0; offset < sizeof *next; offset += CACHE_LINE)
            prefetch((uintptr_t)next + 8 * sizeof *next + offset);
        now->first = next->kept_only ? now->first_kept : 0;
        if (now->first < now->count)
            op_types[next->kind]->run(now, next);
    }
    model->position += now->count;
    for (size_t index = 0; index < model->header.states; index++) {
        state *kept = &model->states[index];
        kept->end = model->position;
        if (kept->entry.kind != STATE_RECURRENT && kept->end > kept->first + kept->entry.slots)
            kept->first = kept->end - kept->entry.slots;
    }
}

static llmc_status check_step(const llmc_model *model, const int32_t *tokens, size_t count) {
    const file_header *header = &model->header;
    if (count > header->context - model->position)
        return fail(LLMC_CONTEXT_FULL, "The model holds %u tokens. Go back, or export it with a longer context.",
                    (unsigned)header->context);
    for (size_t index = 0; index < count; index++)
        if (tokens[index] < 0 || (uint32_t)tokens[index] >= header->vocabulary)
            return fail(LLMC_BAD_ARGUMENT,
                        "Token %d is outside the model's vocabulary of %u. Use the bundle's tokenizer.",
                        (int)tokens[index], (unsigned)header->vocabulary);
    if (header->position_switch && !model->is_long && model->position + count > header->position_switch)
        return fail(LLMC_CANNOT_RESUME,
                    "This model encodes positions in another way past %u tokens. Call llmc_expect_length, and feed the "
                    "text from its start.",
                    (unsigned)header->position_switch);
    return check_resumable(model, model->position);
}

llmc_status llmc_step(llmc_model *model, const int32_t *tokens, size_t count, size_t keep, float *logits) {
    if (!tokens || !count || keep > count || (keep && !logits))
        return fail(LLMC_BAD_ARGUMENT, "llmc_step needs tokens, and room for the logits of at most all of them.");
    llmc_status status = check_step(model, tokens, count);
    if (status)
        return status;
    size_t dropped = count - keep, row = model->header.logits;
    uint64_t float_mode = enter_float_mode();
    for (size_t fed = 0; fed < count;) {
        step now = {.model = model, .tokens = tokens + fed, .start = model->position};
        now.count = smaller(count - fed, model->header.step);
        now.first_kept = smaller(larger(dropped, fed) - fed, now.count);
        now.logits = keep ? logits + (larger(dropped, fed) - dropped) * row : NULL;
        run_ops(model, &now);
        fed += now.count;
    }
    leave_float_mode(float_mode);
    // An overflow in any layer spreads to every logit.
    for (size_t token = 0; token < keep; token++)
        if (!isfinite(logits[token * row]))
            return fail(LLMC_NOT_FINITE, "The model's logits are not finite. Export it at a higher precision.");
    return LLMC_OK;
}
