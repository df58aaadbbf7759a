// Reads a file's tables and trusts nothing in them. Once they pass, no op can reach outside its memory.

#include "ops/ops.h"

#include <stdlib.h>

// Far above any real model's sizes, and low enough that a product of two fits in 64 bits.
enum { LARGEST_SIZE = 1 << 24, LARGEST_STEP = 1 << 16 };

#define DAMAGED "The model's file is damaged: "
#define REMEDY " Copy or export it again."

static bool is_size(uint32_t size) { return size > 0 && size <= LARGEST_SIZE; }

static uint64_t tables_end(const file_header *header) {
    return sizeof *header + (uint64_t)header->states * sizeof(state_entry) +
           (uint64_t)header->programs * sizeof(program_entry) + (uint64_t)header->ops * sizeof(op);
}

static llmc_status load_header(llmc_model *model) {
    file_header *header = &model->header;
    if (model->file_size < sizeof *header || memcmp(model->file, FILE_MAGIC, sizeof header->magic))
        return fail(LLMC_BAD_FILE, "This is not a model that `llmc export -t native` wrote.");
    memcpy(header, model->file, sizeof *header);
    if (header->version != FORMAT_VERSION)
        return fail(LLMC_BAD_FILE, "The model has format %u, and this library reads format %d. Use a later library.",
                    (unsigned)header->version, FORMAT_VERSION);
    if (header->size != model->file_size)
        return fail(LLMC_BAD_FILE, DAMAGED "it has %llu bytes, and should have %llu." REMEDY,
                    (unsigned long long)model->file_size, (unsigned long long)header->size);
    bool sizes_fit = is_size(header->vocabulary) && is_size(header->logits) && is_size(header->context) &&
                     is_size(header->width) && is_size(header->programs) && is_size(header->ops) &&
                     is_size(header->step) && header->step <= LARGEST_STEP && header->position_switch < header->context;
    if (!sizes_fit || tables_end(header) > header->size)
        return fail(LLMC_BAD_FILE, DAMAGED "its header has an impossible size." REMEDY);
    return LLMC_OK;
}

static bool is_valid_state(const state_entry *entry, const file_header *header) {
    if (entry->kind >= STATE_KINDS || entry->type >= TYPES || !is_size(entry->heads) || !is_size(entry->size))
        return false;
    if (entry->kind == STATE_RECURRENT)
        return entry->type == TYPE_FLOAT32;
    uint64_t needed = entry->window ? (uint64_t)entry->window + header->step : header->context;
    return entry->slots % LANES == 0 && entry->slots >= needed && entry->slots <= 2 * LARGEST_SIZE;
}

static bool is_valid_program(const program_entry *program, const file_header *header) {
    return !program->name[sizeof program->name - 1] && (uint64_t)program->first_op + program->ops <= header->ops;
}

static bool is_valid_operand(const llmc_model *model, const op *op, const operand *item) {
    uint64_t end = (uint64_t)item->column + item->size;
    switch (item->space) {
    case SPACE_NONE:
        return item->size == 0;
    case SPACE_STEP:
        return item->size && end <= item->stride && plus(item->base, item->stride) <= model->header.width;
    case SPACE_FILE:
        return item->size && item != op->operands && item->base % sizeof(float) == 0 &&
               plus(item->base, (uint64_t)item->size * sizeof(float)) <= model->file_size;
    case SPACE_LOGITS:
        return item->size && op->kept_only && end <= model->header.logits;
    default:
        return false;
    }
}

static bool is_valid_op(llmc_model *model, const op *op) {
    if (op->kind >= OP_KINDS)
        return false;
    for (size_t index = 0; index < OPERANDS; index++)
        if (!is_valid_operand(model, op, &op->operands[index]))
            return false;
    for (size_t index = 0; index < sizeof op->dims / sizeof *op->dims; index++)
        if (op->dims[index] > LARGEST_SIZE)
            return false;
    scratch_size needed = {0};
    if (!op_types[op->kind]->check(model, op, &needed))
        return false;
    if (needed.shared > model->scratch.shared)
        model->scratch.shared = needed.shared;
    if (needed.per_thread > model->scratch.per_thread)
        model->scratch.per_thread = needed.per_thread;
    return true;
}

llmc_status load_tables(llmc_model *model) {
    llmc_status status = load_header(model);
    if (status)
        return status;
    const file_header *header = &model->header;
    model->states = calloc((size_t)header->states + 1, sizeof(state));
    model->programs = calloc(header->programs, sizeof(program_entry));
    model->ops = calloc(header->ops, sizeof(op));
    if (!model->states || !model->programs || !model->ops)
        return fail(LLMC_NO_MEMORY, "There is no memory for the model's list of ops.");

    const uint8_t *next = model->file + sizeof *header;
    for (unsigned index = 0; index < header->states; index++, next += sizeof(state_entry))
        if (!is_valid_state(memcpy(&model->states[index].entry, next, sizeof(state_entry)), header))
            return fail(LLMC_BAD_FILE, DAMAGED "state %u is impossible." REMEDY, index);
    for (unsigned index = 0; index < header->programs; index++, next += sizeof(program_entry))
        if (!is_valid_program(memcpy(&model->programs[index], next, sizeof(program_entry)), header))
            return fail(LLMC_BAD_FILE, DAMAGED "program %u is impossible." REMEDY, index);
    for (unsigned index = 0; index < header->ops; index++, next += sizeof(op))
        if (!is_valid_op(model, memcpy(&model->ops[index], next, sizeof(op))))
            return fail(LLMC_BAD_FILE, DAMAGED "op %u does not fit its data." REMEDY, index);
    return LLMC_OK;
}
