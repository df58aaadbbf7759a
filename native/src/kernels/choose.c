// Finds the kernel sets that this processor runs.

#include "kernels.h"

#include "llmc.h"

#include <string.h>

enum { MOST_SETS = 3 };

#if defined(__x86_64__)

#include <cpuid.h>

static size_t tuned_sets(const kernel_set **sets) {
    unsigned eax, ebx, ecx = 0, edx;
    size_t count = 0;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
#if defined(LLMC_EMULATE_AVX512)
    sets[count++] = &avx512_kernels;
#else
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw"))
        sets[count++] = &avx512_kernels;
#endif
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && ecx & bit_F16C)
        sets[count++] = &avx2_kernels;
    return count;
}

#elif defined(__aarch64__)

#if defined(_WIN32)
#include <windows.h>
#define HAS_DOT_PRODUCT IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE)
#elif defined(__APPLE__)
#include <sys/sysctl.h>
static bool has_feature(const char *name) {
    int present = 0;
    size_t size = sizeof present;
    return !sysctlbyname(name, &present, &size, NULL, 0) && present;
}
#define HAS_DOT_PRODUCT has_feature("hw.optional.arm.FEAT_DotProd")
#elif defined(__linux__)
#include <sys/auxv.h>
#define HAS_DOT_PRODUCT (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#else
#define HAS_DOT_PRODUCT false
#endif

static size_t tuned_sets(const kernel_set **sets) {
    sets[0] = &dotprod_kernels;
    return HAS_DOT_PRODUCT ? 1 : 0;
}

#else

static size_t tuned_sets(const kernel_set **sets) {
    (void)sets;
    return 0;
}

#endif

static const kernel_set *usable_set(size_t index) {
    const kernel_set *sets[MOST_SETS];
    size_t tuned = tuned_sets(sets);
    return index < tuned ? sets[index] : index == tuned ? &portable_kernels : NULL;
}

const char *llmc_kernels(size_t index) {
    const kernel_set *set = usable_set(index);
    return set ? set->name : NULL;
}

const kernel_set *find_kernels(const char *name) {
    const kernel_set *set;
    for (size_t index = 0; (set = usable_set(index)) && name && strcmp(name, set->name);)
        index++;
    return set;
}
