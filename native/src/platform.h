// What the library needs from the operating system and the processor.

#ifndef LLMC_PLATFORM_H
#define LLMC_PLATFORM_H

#include "names.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { CACHE_LINE = 64 };

// Returns NULL, with the system's reason in `reason`, if the file cannot be mapped.
const void *map_file(const char *path, size_t *size, const char **reason);
void unmap_file(const void *start, size_t size);
// Takes a mapped file's pages out of this process's memory. They come back when they are read.
void release_pages(const void *start, size_t size);

// Returns zeroed pages, which take no memory until they are used.
void *allocate_pages(size_t size);
// A hint for memory that is used all over, where small pages would cost many misses in the address translation cache.
void prefer_large_pages(void *start, size_t size);
void free_pages(void *start, size_t size);

size_t usable_processors(void);

// The address need not be valid.
static inline void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address); }

// The same, but only as far as the second-level cache.
static inline void prefetch_far(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

static inline void pause_briefly(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// Every thread rounds to the nearest and flushes subnormal numbers, whatever the app has chosen for its own.
uint64_t enter_float_mode(void);
void leave_float_mode(uint64_t previous);

#endif
