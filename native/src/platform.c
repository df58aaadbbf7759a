#define _GNU_SOURCE
#include "platform.h"

#include <string.h>

#if defined(_WIN32)

#include <windows.h>

const void *map_file(const char *path, size_t *size, const char **reason) {
    wchar_t wide[4096];
    *reason = "it cannot be opened";
    if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, sizeof wide / sizeof *wide))
        return NULL;
    DWORD shared = FILE_SHARE_READ | FILE_SHARE_DELETE;
    HANDLE file = CreateFileW(wide, GENERIC_READ, shared, NULL, OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, NULL);
    if (file == INVALID_HANDLE_VALUE)
        return NULL;
    LARGE_INTEGER bytes = {0};
    HANDLE mapping = GetFileSizeEx(file, &bytes) ? CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL) : NULL;
    const void *start = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0) : NULL;
    if (mapping)
        CloseHandle(mapping);
    CloseHandle(file);
    *size = (size_t)bytes.QuadPart;
    *reason = "it is empty, or cannot be mapped";
    return start;
}

void unmap_file(const void *start, size_t size) {
    (void)size;
    UnmapViewOfFile(start);
}

// Unlocking pages that are not locked takes them out of the working set.
void release_pages(const void *start, size_t size) { VirtualUnlock((void *)start, size); }

void *allocate_pages(size_t size) { return VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }

void prefer_large_pages(void *start, size_t size) { (void)start, (void)size; }

void free_pages(void *start, size_t size) {
    (void)size;
    VirtualFree(start, 0, MEM_RELEASE);
}

size_t usable_processors(void) {
    DWORD_PTR allowed = 0, present = 0;
    if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present) && allowed != present)
        return (size_t)__builtin_popcountll(allowed);
    return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

#else

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

const void *map_file(const char *path, size_t *size, const char **reason) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) {
        *reason = strerror(errno);
        return NULL;
    }
    struct stat status;
    void *start = MAP_FAILED;
    *reason = "it is empty, or not a file";
    if (!fstat(file, &status) && S_ISREG(status.st_mode) && status.st_size > 0) {
        *size = (size_t)status.st_size;
        if ((start = mmap(NULL, *size, PROT_READ, MAP_SHARED, file, 0)) == MAP_FAILED)
            *reason = strerror(errno);
    }
    close(file);
    return start == MAP_FAILED ? NULL : start;
}

void unmap_file(const void *start, size_t size) { munmap((void *)start, size); }

void release_pages(const void *start, size_t size) { madvise((void *)start, size, MADV_DONTNEED); }

void *allocate_pages(size_t size) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

void prefer_large_pages(void *start, size_t size) {
    (void)start, (void)size;
#if defined(MADV_HUGEPAGE)
    madvise(start, size, MADV_HUGEPAGE);
#endif
}

void free_pages(void *start, size_t size) { munmap(start, size); }

size_t usable_processors(void) {
#if defined(__linux__)
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed))
        return (size_t)CPU_COUNT(&allowed);
#endif
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 0 ? (size_t)online : 1;
}

#endif

#if defined(__x86_64__)

#include <xmmintrin.h>

enum { MASKED_EXCEPTIONS = 0x1F80, FLUSH_RESULTS = 0x8000, FLUSH_INPUTS = 0x40, X87_FULL_PRECISION = 0x37F };

// MinGW's maths library computes on the x87 unit, whose precision differs between a program's threads.
uint64_t enter_float_mode(void) {
    uint16_t x87;
    __asm__ volatile("fnstcw %0" : "=m"(x87));
    uint64_t previous = (uint64_t)x87 << 32 | _mm_getcsr();
    leave_float_mode((uint64_t)X87_FULL_PRECISION << 32 | MASKED_EXCEPTIONS | FLUSH_RESULTS | FLUSH_INPUTS);
    return previous;
}

void leave_float_mode(uint64_t previous) {
    uint16_t x87 = (uint16_t)(previous >> 32);
    __asm__ volatile("fldcw %0" : : "m"(x87));
    _mm_setcsr((uint32_t)previous);
}

#elif defined(__aarch64__)

enum { FLUSH_TO_ZERO = 1 << 24 };

uint64_t enter_float_mode(void) {
    uint64_t previous;
    __asm__ volatile("mrs %0, fpcr" : "=r"(previous));
    leave_float_mode(FLUSH_TO_ZERO);
    return previous;
}

void leave_float_mode(uint64_t previous) { __asm__ volatile("msr fpcr, %0" : : "r"(previous) : "memory"); }

#else

uint64_t enter_float_mode(void) { return 0; }
void leave_float_mode(uint64_t previous) { (void)previous; }

#endif
