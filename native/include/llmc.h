// Runs the file that `llmc export -t native` writes.
//
// A token's logits are the same bits whatever the step size, the number of threads or what the cache held before.
// One thread at a time may call into a model. Separate models are independent, and share a file's mapped weights.

#ifndef LLMC_H
#define LLMC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(LLMC_EXPORTS)
#define LLMC_API __declspec(dllexport)
#elif defined(LLMC_EXPORTS)
#define LLMC_API __attribute__((visibility("default")))
#else
#define LLMC_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define LLMC_ABI_VERSION 1

typedef struct llmc_model llmc_model;

typedef enum {
    LLMC_OK = 0,
    LLMC_BAD_ARGUMENT,
    LLMC_BAD_FILE,      // missing, damaged, or of a later format. Also a snapshot that is not this model's
    LLMC_NO_MEMORY,     // or no threads
    LLMC_CONTEXT_FULL,  // the tokens do not fit; nothing was fed
    LLMC_CANNOT_RESUME, // go back to 0 or restore a snapshot, then feed the tokens again
    LLMC_NOT_FINITE,    // the model overflowed; go back to 0
} llmc_status;

// Zero gives each field's default.
typedef struct {
    uint32_t threads;    // by default, one for each processor that this process may use
    const char *kernels; // a name from llmc_kernels(); by default the fastest
    uint64_t max_memory; // refuse a model whose state and buffers need more bytes than this
    bool stream_weights; // llmc_open only: give weights back to the system after use. Slow, but needs little memory
} llmc_options;

typedef struct {
    uint32_t vocabulary; // token ids are below this
    uint32_t logits;     // in one token's row
    uint32_t context;    // the most tokens that the state holds
    uint32_t threads;
    uint64_t memory; // bytes of state and buffers with a full context. The mapped weights come on top
    const char *kernels;
} llmc_info;

// The parts of a model's state.
typedef enum {
    LLMC_HISTORY = 1, // KV caches that hold every position
    LLMC_RECENT = 2,  // sliding windows and recurrent states. A snapshot of these is a point to go back to
    LLMC_EVERYTHING = 3,
} llmc_parts;

LLMC_API uint32_t llmc_abi_version(void);

// Returns the cause of this thread's latest failure.
LLMC_API const char *llmc_last_error(void);

// Returns the name of a kernel set that this processor runs, the fastest first, or NULL past the last.
LLMC_API const char *llmc_kernels(size_t index);

// `path` is a bundle's native/model.llmc, in UTF-8. `options` may be NULL.
LLMC_API llmc_status llmc_open(const char *path, const llmc_options *options, llmc_model **model);

// The same, for a file that the app has mapped, aligned to 4 bytes. The bytes must outlive the model.
LLMC_API llmc_status llmc_open_memory(const void *file, size_t size, const llmc_options *options, llmc_model **model);

LLMC_API void llmc_close(llmc_model *model);

LLMC_API const llmc_info *llmc_describe(const llmc_model *model);

// Feeds `count` tokens, and writes the logits of the last `keep` to `logits`, row after row. It allocates nothing.
LLMC_API llmc_status llmc_step(llmc_model *model, const int32_t *tokens, size_t count, size_t keep, float *logits);

// Returns the number of tokens that the state covers.
LLMC_API size_t llmc_position(const llmc_model *model);

// Forgets the tokens from `position` on. A sliding window goes back only a little way, and a recurrent state only to 0.
LLMC_API llmc_status llmc_go_back(llmc_model *model, size_t position);

LLMC_API bool llmc_can_go_back(const llmc_model *model, llmc_parts parts, size_t position);

// Says how long the text will be after the next steps. Only LongRoPE models need it: they encode every position in
// another way once a text passes their switch, so crossing it sets the position to 0.
LLMC_API void llmc_expect_length(llmc_model *model, size_t tokens);

// Chooses one of the bundle's LoRA adapters, or with NULL none. A change sets the position to 0.
LLMC_API llmc_status llmc_use_adapter(llmc_model *model, const char *name);

// Returns the bytes that llmc_save writes for the first `position` tokens, or 0 if the state cannot go back there.
LLMC_API size_t llmc_snapshot_size(const llmc_model *model, llmc_parts parts, size_t position);

LLMC_API llmc_status llmc_save(const llmc_model *model, llmc_parts parts, size_t position, void *snapshot, size_t size);

// Restores a snapshot's parts and its adapter, or changes nothing. LLMC_HISTORY alone drops the recent parts, so
// restore it first. LLMC_RECENT alone needs the same text's history.
LLMC_API llmc_status llmc_restore(llmc_model *model, const void *snapshot, size_t size);

#ifdef __cplusplus
}
#endif

#endif
