// Opens and closes a model. All of its memory is allocated here.

#include "model.h"
#include "platform.h"

#include <stdlib.h>

#if defined(__SANITIZE_ADDRESS__) || defined(LLMC_ADDRESS_SANITIZER)
#include <sanitizer/asan_interface.h>
#define GUARD_BYTES 256
#else
#define GUARD_BYTES 0
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
#endif

enum { MOST_THREADS = 1024 };

uint32_t llmc_abi_version(void) { return LLMC_ABI_VERSION; }

const llmc_info *llmc_describe(const llmc_model *model) { return &model->info; }

// Returns the next part of the model's memory, or NULL while that is only being measured.
static uint8_t *take(llmc_model *model, uint64_t *used, uint64_t bytes) {
    uint8_t *start = model->memory ? model->memory + *used : NULL;
    uint64_t padded = plus(round_up(bytes, CACHE_LINE), GUARD_BYTES);
    if (start) {
        ASAN_POISON_MEMORY_REGION(start + bytes, padded - bytes);
    }
    *used = plus(*used, padded);
    return start;
}

static uint64_t place_memory(llmc_model *model) {
    const file_header *header = &model->header;
    uint64_t used = 0;
    model->buffers = (float *)take(model, &used, (uint64_t)header->width * header->step * sizeof(float));
    model->shared_scratch = take(model, &used, model->scratch.shared);
    model->thread_scratch = take(model, &used, times(model->scratch.per_thread, model->info.threads));
    for (size_t index = 0; index < header->states; index++)
        model->states[index].data = take(model, &used, state_bytes(&model->states[index].entry));
    return used;
}

static llmc_status prepare(llmc_model *model, const llmc_options *options) {
    if (options->threads > MOST_THREADS)
        return fail(LLMC_BAD_ARGUMENT, "A model takes at most %d threads.", MOST_THREADS);
    if (!(model->kernels = find_kernels(options->kernels)))
        return fail(LLMC_BAD_ARGUMENT, "This processor has no kernels named %s. Its fastest are %s.", options->kernels,
                    llmc_kernels(0));
    llmc_status status = load_tables(model);
    if (status)
        return status;
    model->stream_weights = options->stream_weights && model->mapped;
    model->scratch.per_thread = round_up(model->scratch.per_thread, 2 * CACHE_LINE);
    model->info = (llmc_info){
        .vocabulary = model->header.vocabulary,
        .logits = model->header.logits,
        .context = model->header.context,
        .threads = options->threads ? options->threads : (uint32_t)smaller(usable_processors(), MOST_THREADS),
        .kernels = model->kernels->name,
    };
    uint64_t bytes = model->info.memory = place_memory(model);
    bool allowed = bytes <= SIZE_MAX / 2 && (!options->max_memory || bytes <= options->max_memory);
    if (!allowed || !(model->memory = allocate_pages((size_t)bytes)))
        return fail(LLMC_NO_MEMORY,
                    "The model's state and buffers need %llu MiB, which is more than it can have. Export it with a "
                    "shorter context.",
                    (unsigned long long)parts_of(bytes, 1 << 20));
    place_memory(model);
    prefer_large_pages(model->memory, (size_t)(model->thread_scratch - model->memory));
    if (!(model->pool = pool_start(model->info.threads)))
        return fail(LLMC_NO_MEMORY, "Cannot start %u threads. Ask for fewer.", (unsigned)model->info.threads);
    return LLMC_OK;
}

static llmc_status open_file(const void *file, size_t size, bool mapped, const llmc_options *options,
                             llmc_model **result) {
    llmc_model *model = calloc(1, sizeof *model);
    if (!model) {
        if (mapped)
            unmap_file(file, size);
        return fail(LLMC_NO_MEMORY, "There is no memory for a model.");
    }
    model->file = file;
    model->file_size = size;
    model->mapped = mapped;
    llmc_status status = prepare(model, options ? options : &(llmc_options){0});
    if (status)
        llmc_close(model);
    else
        *result = model;
    return status;
}

llmc_status llmc_open(const char *path, const llmc_options *options, llmc_model **model) {
    if (!path || !model)
        return fail(LLMC_BAD_ARGUMENT, "llmc_open needs a path, and a place for the model.");
    *model = NULL;
    size_t size = 0;
    const char *reason = "";
    const void *file = map_file(path, &size, &reason);
    if (!file)
        return fail(LLMC_BAD_FILE, "Cannot read %s: %s. Give the path of a bundle's native/model.llmc.", path, reason);
    return open_file(file, size, true, options, model);
}

llmc_status llmc_open_memory(const void *file, size_t size, const llmc_options *options, llmc_model **model) {
    if (!file || (uintptr_t)file % sizeof(float) || !model)
        return fail(LLMC_BAD_ARGUMENT,
                    "llmc_open_memory needs bytes that are aligned to 4, and a place for the model.");
    *model = NULL;
    return open_file(file, size, false, options, model);
}

void llmc_close(llmc_model *model) {
    if (!model)
        return;
    if (model->pool)
        pool_stop(model->pool);
    if (model->memory) {
        ASAN_UNPOISON_MEMORY_REGION(model->memory, model->info.memory);
        free_pages(model->memory, (size_t)model->info.memory);
    }
    if (model->mapped)
        unmap_file(model->file, model->file_size);
    free(model->ops);
    free(model->programs);
    free(model->states);
    free(model);
}
