/* What the thread pool needs from the processor: its features, a spin hint, denormal control. */
#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#define has_avx2() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#define has_avx512() (has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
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
