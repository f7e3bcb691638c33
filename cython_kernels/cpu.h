/* What tipe needs from the processor: its features, a spin hint, denormal control. */
#pragma once
#include <stdint.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>

/* Whether all the `bits` are set in a register of CPUID's answer, and the system saves the `state` that they need. */
static inline int cpu_has(unsigned leaf, unsigned part, int place, unsigned bits, unsigned state) {
    unsigned r[4] = {0}, saved = 0, high;
    if (__get_cpuid(1, r, r + 1, r + 2, r + 3) && r[2] & bit_OSXSAVE) __asm__("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    return (saved & state) == state && __get_cpuid_count(leaf, part, r, r + 1, r + 2, r + 3) && (r[place] & bits) == bits;
}

#define has_avx2() (cpu_has(1, 0, 2, bit_FMA, 0x6) && cpu_has(7, 0, 1, bit_AVX2, 0x6))
#define has_avx512() (has_avx2() && cpu_has(7, 0, 1, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW, 0xe6))
#define has_avx512_vnni() cpu_has(7, 0, 2, 1 << 11, 0xe6)
#define has_avx512_bf16() cpu_has(7, 1, 0, 1 << 5, 0xe6)
#define has_amx_bf16() cpu_has(7, 0, 3, 1 << 22 | 1 << 24, 0x60000)
#define has_avx_vnni() cpu_has(7, 1, 0, 1 << 4, 0x6)
#define spin_hint() _mm_pause()
#define FLUSH_DENORMALS 0x8040
#define float_mode() _mm_getcsr()
#define set_float_mode(mode) _mm_setcsr(mode)

#elif defined(__aarch64__)
#define has_avx2() 0
#define has_avx512() 0
#define spin_hint() __asm__ volatile("yield")
#define FLUSH_DENORMALS (1 << 24)
static inline uint64_t float_mode(void) { uint64_t m; __asm__ volatile("mrs %0, fpcr" : "=r"(m)); return m; }
static inline void set_float_mode(uint64_t m) { __asm__ volatile("msr fpcr, %0" : : "r"(m)); }

#else
#error "tipe builds on x86-64 and 64-bit Arm"
#endif

#define atomic_get(p) __atomic_load_n(p, __ATOMIC_SEQ_CST)
#define atomic_set(p, v) __atomic_store_n(p, v, __ATOMIC_RELEASE)
#define atomic_add(p, v) __atomic_add_fetch(p, v, __ATOMIC_SEQ_CST)
#define atomic_swap(p, expected, v) __sync_bool_compare_and_swap(p, expected, v)
