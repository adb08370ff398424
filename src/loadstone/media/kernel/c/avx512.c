/* The resize on AVX-512 F and BW. */
#include "kernel.h"

#ifdef X86_64
#include "x86.h"

#define TARGET ENABLE("avx512f,avx512bw")
#define BYTES 64
#define V(operation) _mm512_##operation
typedef __m512i Vector;

TARGET INLINE Vector zero(void) { return _mm512_setzero_si512(); }

TARGET INLINE Vector load_windows(const uint8_t *row, const int32_t *starts) {
    const Vector first = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)(row + starts[0])));
    return _mm512_mask_broadcast_i32x4(first, 0xFF00, _mm_loadu_si128((const __m128i *)(row + starts[1])));
}

/* The sums of neighbours, first those of a and then those of b. */
TARGET INLINE Vector add_pairs(Vector a, Vector b) {
    const Vector even = _mm512_set_epi32(30, 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
    const Vector odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
    return _mm512_add_epi32(_mm512_permutex2var_epi32(a, even, b), _mm512_permutex2var_epi32(a, odd, b));
}

/* Clamp to bytes, and undo the order in which packing leaves the lanes. */
TARGET INLINE void store_levels(uint8_t *to, Vector packed) {
    const Vector order = _mm512_set_epi32(0, 0, 0, 0, 0, 0, 0, 0, 13, 9, 5, 1, 12, 8, 4, 0);
    const Vector levels = _mm512_permutexvar_epi32(order, _mm512_packus_epi16(packed, packed));
    _mm256_storeu_si256((__m256i *)to, _mm512_castsi512_si256(levels));
}

#include "vector_loops.h"

const Loops avx512_loops = {"avx512",   avx2_split, avx2_join, avx2_transpose, table_size,
                            fill_table, horizontal, vertical,  avx2_convert,   avx2_flush};
#endif
