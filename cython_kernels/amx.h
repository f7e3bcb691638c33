/* Intel's matrix unit, which has eight registers of 16 vectors. One instruction multiplies two of them, in pairs of
 * bfloat16, and adds to a third. */

enum { AMX_ROWS = 32, AMX_DEPTH = LANES };

#if defined(X86) && LANES == 16 && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12) /* it assembles */
#include <sys/syscall.h>
#include <unistd.h>

/* Linux saves these registers only for a process that has asked, and ends any other that uses them. */
static int amx_is_granted(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    static int answer = -1;
    if (atomic_get(&answer) < 0)
        atomic_set(&answer, has_amx_bf16() && has_avx512_bf16() && !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA));
    return atomic_get(&answer);
}

INLINE void amx_begin(void) {
    static const struct {
        uint8_t palette[16];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

INLINE void amx_end(void) { __asm__ volatile("tilerelease"); }

#define AMX(instruction, data, pitch) __asm__ volatile(instruction : : "r"(data), "r"((pitch) * sizeof(vec)) : "memory")

/* Registers 0 to 3 hold the sums, of the upper and lower 16 rows by two columns. */
INLINE void amx_clear(vec sums[AMX_ROWS][2]) {
    __asm__ volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
}

/* `a` has a vector of AMX_DEPTH steps for each row. The columns are in panels. */
INLINE void amx_add_product(vec sums[AMX_ROWS][2], const vec* a, const vec* left, const vec* right) {
    AMX("tileloadd (%0,%1), %%tmm4", a, 1);
    AMX("tileloaddt1 (%0,%1), %%tmm6; tdpbf16ps %%tmm6, %%tmm4, %%tmm0", left, TILE_COLUMNS);
    AMX("tileloaddt1 (%0,%1), %%tmm7; tdpbf16ps %%tmm7, %%tmm4, %%tmm1", right, TILE_COLUMNS);
    AMX("tileloadd (%0,%1), %%tmm5; tdpbf16ps %%tmm6, %%tmm5, %%tmm2; tdpbf16ps %%tmm7, %%tmm5, %%tmm3", a + 16, 1);
}

INLINE void amx_store(vec sums[AMX_ROWS][2]) {
    AMX("tilestored %%tmm0, (%0,%1)", &sums[0][0], 2);
    AMX("tilestored %%tmm1, (%0,%1)", &sums[0][1], 2);
    AMX("tilestored %%tmm2, (%0,%1)", &sums[16][0], 2);
    AMX("tilestored %%tmm3, (%0,%1)", &sums[16][1], 2);
}

#else /* an imitation, so that any machine can run the tests */
#define amx_is_granted() 0
#define amx_begin()
#define amx_end()
#define amx_clear(sums) memset(sums, 0, sizeof sums)
#define amx_store(sums)
static void amx_add_product(vec sums[AMX_ROWS][2], const vec* a, const vec* left, const vec* right) {
    for (int i = 0; i < AMX_ROWS; i++)
        for (int k = 0; k < AMX_DEPTH; k++)
            for (int j = 0; j < 2; j++) {
                const bits w = ((bits)a[i])[k] + (bits){0}, x = (bits)(j ? right : left)[k * TILE_COLUMNS];
                sums[i][j] += (vec)(w & 0xffff0000) * (vec)(x & 0xffff0000) + (vec)(w << 16) * (vec)(x << 16);
            }
}
#endif
