// Saves and restores state. After the header, each state has its first position and then its values.

#include "model.h"

#define SNAPSHOT_MAGIC "llmc-kv1"

typedef struct {
    char magic[8];
    uint8_t identity[16];
    uint32_t parts, position, program, is_long;
} snapshot_header;

static uint64_t held_bytes(const state_entry *entry, size_t first, size_t position) {
    if (entry->kind == STATE_RECURRENT)
        return position ? state_bytes(entry) : 0;
    return (uint64_t)entry->heads * entry->size * type_bytes(entry->type) * (position - first);
}

static void copy(uint8_t *in_state, uint8_t *in_snapshot, size_t bytes, bool saving) {
    memcpy(saving ? in_snapshot : in_state, saving ? in_state : in_snapshot, bytes);
}

// Copies a state's values to or from a snapshot, and returns where they end there.
static uint8_t *transfer(const state *kept, size_t first, size_t position, uint8_t *next, bool saving) {
    const state_entry *entry = &kept->entry;
    if (entry->kind == STATE_RECURRENT) {
        copy(kept->data, next, held_bytes(entry, first, position), saving);
        return next + held_bytes(entry, first, position);
    }
    size_t item = type_bytes(entry->type);
    for (size_t head = 0; head < entry->heads; head++) {
        for (size_t at = first, count = 1; at < position; at += count) {
            uint8_t *row = cache_row(kept, head, at);
            if (entry->kind == STATE_VALUES) {
                copy(row, next, entry->size * item, saving);
            } else {
                count = smaller(LANES - at % LANES, position - at);
                for (size_t channel = 0; channel < entry->size; channel++)
                    copy(row + channel * LANES * item, next + channel * count * item, count * item, saving);
            }
            next += count * entry->size * item;
        }
    }
    return next;
}

size_t llmc_snapshot_size(const llmc_model *model, llmc_parts parts, size_t position) {
    if (!parts || parts > LLMC_EVERYTHING || !llmc_can_go_back(model, parts, position))
        return 0;
    size_t size = sizeof(snapshot_header);
    for (const state *kept = model->states; kept < model->states + model->header.states; kept++)
        if (parts & part_of(&kept->entry))
            size += sizeof(uint32_t) + held_bytes(&kept->entry, smaller(kept->first, position), position);
    return size;
}

llmc_status llmc_save(const llmc_model *model, llmc_parts parts, size_t position, void *snapshot, size_t size) {
    size_t needed = llmc_snapshot_size(model, parts, position);
    if (!needed)
        return fail(LLMC_CANNOT_RESUME, "The state cannot go back to that position. Save it at llmc_position.");
    if (!snapshot || size != needed)
        return fail(LLMC_BAD_ARGUMENT, "llmc_save needs as many bytes as llmc_snapshot_size returns.");
    snapshot_header header = {{0}, {0}, parts, (uint32_t)position, model->program, model->is_long};
    memcpy(header.magic, SNAPSHOT_MAGIC, sizeof header.magic);
    memcpy(header.identity, model->header.identity, sizeof header.identity);
    uint8_t *next = (uint8_t *)memcpy(snapshot, &header, sizeof header) + sizeof header;
    for (const state *kept = model->states; kept < model->states + model->header.states; kept++) {
        if (parts & part_of(&kept->entry)) {
            uint32_t first = (uint32_t)smaller(kept->first, position);
            memcpy(next, &first, sizeof first);
            next = transfer(kept, first, position, next + sizeof first, true);
        }
    }
    return LLMC_OK;
}

static bool is_whole(const llmc_model *model, const snapshot_header *header, const uint8_t *bytes, size_t size) {
    size_t position = header->position;
    if (!header->parts || header->parts > LLMC_EVERYTHING || position > model->header.context ||
        header->program >= model->header.programs || header->is_long > (model->header.position_switch ? 1u : 0u))
        return false;
    uint64_t offset = sizeof *header;
    for (const state *kept = model->states; kept < model->states + model->header.states; kept++) {
        const state_entry *entry = &kept->entry;
        uint32_t first;
        if (!(header->parts & part_of(entry)))
            continue;
        if (offset + sizeof first > size)
            return false;
        memcpy(&first, bytes + offset, sizeof first);
        bool fits = entry->kind == STATE_RECURRENT
                        ? first == 0
                        : first <= window_start(position, entry->window) && position - first <= entry->slots;
        if (!fits)
            return false;
        offset += sizeof first + held_bytes(entry, first, position);
    }
    return offset == size;
}

llmc_status llmc_restore(llmc_model *model, const void *snapshot, size_t size) {
    snapshot_header header;
    if (!snapshot || size < sizeof header || memcmp(snapshot, SNAPSHOT_MAGIC, sizeof header.magic))
        return fail(LLMC_BAD_FILE, "This is not a snapshot that llmc_save wrote.");
    memcpy(&header, snapshot, sizeof header);
    if (memcmp(header.identity, model->header.identity, sizeof header.identity))
        return fail(LLMC_BAD_FILE, "The snapshot is from another model. Feed the tokens instead.");
    if (!is_whole(model, &header, snapshot, size))
        return fail(LLMC_BAD_FILE, "The snapshot is damaged. Feed the tokens instead.");
    if (header.program != model->program || header.is_long != model->is_long)
        llmc_go_back(model, 0);
    model->program = header.program;
    model->is_long = header.is_long;
    uint8_t *next = (uint8_t *)snapshot + sizeof header;
    for (state *kept = model->states; kept < model->states + model->header.states; kept++) {
        if (header.parts & part_of(&kept->entry)) {
            uint32_t first;
            memcpy(&first, next, sizeof first);
            next = transfer(kept, first, header.position, next + sizeof first, false);
            kept->first = first;
            kept->end = header.position;
        } else if (header.parts == LLMC_HISTORY) {
            kept->first = kept->end = 0; // it may be from another text
        }
    }
    model->position = header.position;
    return LLMC_OK;
}
