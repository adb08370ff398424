/* Undo the row filters of PNG. They are section 9 of its specification. */
#include <string.h>

#include "kernel.h"

#ifdef X86_64
#include "x86.h"
#endif

enum { NONE, SUB, UP, AVERAGE, PAETH };
#define STRETCH 48 /* Whole pixels at every step. */

INLINE int paeth(int left, int up, int corner) {
    /* The corner wins between two thresholds, and outside them the neighbour on the far side does. */
    const int pivot = 3 * corner - left - up, low = left < up ? left : up, high = left < up ? up : left;
    const int inner = high <= pivot ? low : corner;
    return pivot <= low ? high : inner;
}

INLINE void bytes_by(int filter, Index step, const uint8_t *from, const uint8_t *above, uint8_t *to, Index at,
                     Index end) {
    for (Index channel = 0; channel < step; channel++) {
        int left = to[at + channel - step];
        for (Index x = at + channel; x < end; x += step) {
            const int up = above[x];
            const int guess = filter == SUB       ? left
                              : filter == AVERAGE ? (left + up) / 2
                                                  : paeth(left, up, above[x - step]);
            to[x] = (uint8_t)(left = (uint8_t)(from[x] + guess));
        }
    }
}

#ifdef X86_64
INLINE __m128i load_4(const uint8_t *from) {
    int32_t word;
    memcpy(&word, from, 4);
    return _mm_cvtsi32_si128(word);
}

/* The pixel at `from`, and beside it the one `next` bytes further on, if that is not 0. */
INLINE __m128i widened(const uint8_t *from, Index next) {
    const __m128i pixels = next ? _mm_unpacklo_epi32(load_4(from), load_4(from + next)) : load_4(from);
    return _mm_unpacklo_epi8(pixels, _mm_setzero_si128());
}

INLINE void store_4(uint8_t *to, __m128i pixels) {
    const int32_t word = _mm_cvtsi128_si32(pixels);
    memcpy(to, &word, 4);
}

/* A stretch, with all channels of a pixel at once. With a step of 3, it touches one byte past its end.
 * Each pixel waits for the one on its left, so a second stretch, `next` bytes on in the next row, is free. */
INLINE void pixels_by(int filter, Index step, const uint8_t *from, const uint8_t *above, uint8_t *to,
                      Index at, Index next) {
    __m128i left = widened(to + at - step, next), corner = widened(above + at - step, next);
    for (const Index end = at + STRETCH; at < end; at += step) {
        const __m128i up = widened(above + at, next);
        __m128i base = widened(from + at, next ? next + 1 : 0), guess = left;
        if (filter == AVERAGE) guess = _mm_srli_epi16(_mm_add_epi16(left, up), 1);
        if (filter == PAETH) {
            /* As paeth(), in sums, so that few instructions wait for the pixel on the left. */
            const __m128i thrice = _mm_add_epi16(_mm_add_epi16(corner, corner), corner);
            const __m128i pivot = _mm_sub_epi16(_mm_sub_epi16(thrice, up), left);
            const __m128i low = _mm_min_epi16(left, up), high = _mm_max_epi16(left, up);
            const __m128i to_low = _mm_andnot_si128(_mm_cmpgt_epi16(high, pivot), _mm_sub_epi16(low, corner));
            guess = _mm_andnot_si128(_mm_cmpgt_epi16(pivot, low), _mm_sub_epi16(high, corner));
            base = _mm_add_epi8(_mm_add_epi8(base, corner), to_low);
        }
        left = _mm_and_si128(_mm_add_epi8(base, guess), _mm_set1_epi16(0xFF));
        corner = up;
        const __m128i pixels = _mm_packus_epi16(left, left);
        store_4(to + at, pixels);
        if (next) store_4(to + at + next, _mm_srli_epi64(pixels, 32));
    }
}
#endif

INLINE int is_zero(const uint8_t *from) {
    uint64_t words[STRETCH / 8], any = 0;
    memcpy(words, from, STRETCH);
    for (int i = 0; i < STRETCH / 8; i++) any |= words[i];
    return !any;
}

/* Most of a screenshot repeats the row above. */
INLINE int repeats_above(Index step, const uint8_t *from, const uint8_t *above, const uint8_t *to, Index at) {
    return is_zero(from + at) && !memcmp(to + at - step, above + at - step, (size_t)step);
}

INLINE void stretch_by(int filter, Index step, const uint8_t *from, const uint8_t *above, uint8_t *to,
                       Index at) {
    if (filter == PAETH && repeats_above(step, from, above, to, at)) memcpy(to + at, above + at, STRETCH);
#ifdef X86_64
    else if (step == 3 || step == 4) pixels_by(filter, step, from, above, to, at, 0);
#endif
    else bytes_by(filter, step, from, above, to, at, at + STRETCH);
}

INLINE void first_pixel(int filter, Index step, const uint8_t *from, const uint8_t *above, uint8_t *to) {
    for (Index x = 0; x < step; x++)
        to[x] = (uint8_t)(from[x] + (filter == SUB ? 0 : filter == AVERAGE ? above[x] / 2 : above[x]));
}

INLINE void row_by(int filter, Index step, const uint8_t *from, const uint8_t *above, uint8_t *to,
                   Index bytes) {
    first_pixel(filter, step, from, above, to);
    Index at = step;
    for (; at + STRETCH < bytes; at += STRETCH) stretch_by(filter, step, from, above, to, at);
    bytes_by(filter, step, from, above, to, at, bytes);
}

#ifdef X86_64
/* Two rows of the filter that photos mostly have. The second follows one stretch behind the first. */
INLINE void two_rows_by(Index step, const uint8_t *from, const uint8_t *above, uint8_t *to, Index bytes) {
    const uint8_t *second = from + bytes + 1;
    first_pixel(PAETH, step, from, above, to);
    first_pixel(PAETH, step, second, to, to + bytes);
    stretch_by(PAETH, step, from, above, to, step);
    Index at = step + STRETCH;
    for (; at + STRETCH < bytes; at += STRETCH) {
        if (is_zero(from + at) && is_zero(second + at - STRETCH)) {
            stretch_by(PAETH, step, from, above, to, at);
            stretch_by(PAETH, step, second, to, to + bytes, at - STRETCH);
        } else {
            pixels_by(PAETH, step, from, above, to, at, bytes - STRETCH);
        }
    }
    bytes_by(PAETH, step, from, above, to, at, bytes);
    bytes_by(PAETH, step, second, to, to + bytes, at - STRETCH, bytes);
}
#endif

INLINE void row_of_step(int filter, Index step, const uint8_t *from, const uint8_t *above, uint8_t *to,
                        Index bytes) {
    if (step == 1) row_by(filter, 1, from, above, to, bytes);
    else if (step == 3) row_by(filter, 3, from, above, to, bytes);
    else if (step == 4) row_by(filter, 4, from, above, to, bytes);
    else row_by(filter, step, from, above, to, bytes);
}

int unfilter_rows(const uint8_t *from, uint8_t *above, Index rows, Index bytes, Index step) {
    for (; rows > 0; rows--, from += bytes, above += bytes) {
        uint8_t *to = above + bytes;
        const int filter = *from++;
#ifdef X86_64
        const int has_twin = filter == PAETH && rows > 1 && from[bytes] == PAETH;
        if (has_twin && (step == 3 || step == 4) && bytes > 2 * STRETCH) {
            if (step == 3) two_rows_by(3, from, above, to, bytes);
            else two_rows_by(4, from, above, to, bytes);
            rows--, from += bytes + 1, above += bytes;
            continue;
        }
#endif
        if (filter == NONE) memcpy(to, from, (size_t)bytes);
        else if (filter == UP)
            for (Index x = 0; x < bytes; x++) to[x] = (uint8_t)(from[x] + above[x]);
        else if (filter == SUB) row_of_step(SUB, step, from, above, to, bytes);
        else if (filter == AVERAGE) row_of_step(AVERAGE, step, from, above, to, bytes);
        else if (filter == PAETH) row_of_step(PAETH, step, from, above, to, bytes);
        else return 0;
    }
    return 1;
}
