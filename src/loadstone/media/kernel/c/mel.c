/* A mel spectrogram, with a frame in each lane of a vector. features.py does the same in NumPy. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

#ifdef HAS_VECTOR_TYPES
#define LANES 8

typedef float Lanes __attribute__((vector_size(LANES * sizeof(float))));

typedef struct {
    Lanes re, im;
} Point;

typedef struct {
    float re, im;
} Root;

/* Even samples become the real parts and odd ones the imaginary, which halves the transform. */
INLINE void load_frames(const Mel *mel, Index first, Lanes *values) {
    const float *own[LANES];
    for (int lane = 0; lane < LANES; lane++)
        own[lane] = mel->samples + lesser(first + lane, mel->frames - 1) * mel->hop;
    for (Index at = 0; at < mel->window_length; at++) {
        const Lanes samples = {own[0][at], own[1][at], own[2][at], own[3][at],
                               own[4][at], own[5][at], own[6][at], own[7][at]};
        values[at] = samples * mel->window[at];
    }
    memset(values + mel->window_length, 0, (size_t)(mel->fft - mel->window_length) * sizeof(Lanes));
}

/* One step of Stockham's transform: join `radix` transforms of length `done` into each of `count`.
 * The radix is 2 or 5. */
INLINE void join_by(Index radix, Index done, Index count, const Root *roots, const Point *restrict from,
                    Point *restrict to) {
    const Index gap = done * count;
    for (Index bin = 0; bin < done; bin++, from += (radix - 1) * count)
        for (Index k = 0; k < count; k++, from++, to++) {
            Point t[5] = {*from};
            for (Index q = 1; q < radix; q++) {
                const Root root = roots[2 * count * bin * q];
                const Point *term = from + q * count;
                t[q] =
                    (Point){term->re * root.re - term->im * root.im, term->re * root.im + term->im * root.re};
            }
            if (radix == 2) {
                to[0] = (Point){t[0].re + t[1].re, t[0].im + t[1].im};
                to[gap] = (Point){t[0].re - t[1].re, t[0].im - t[1].im};
                continue;
            }
            to[0] = (Point){t[0].re + (t[1].re + t[4].re) + (t[2].re + t[3].re),
                            t[0].im + (t[1].im + t[4].im) + (t[2].im + t[3].im)};
            for (Index turn = 1; turn <= 2; turn++) {
                const Root a = roots[2 * gap * turn], b = roots[4 * gap * turn];
                const Lanes re = t[0].re + (t[1].re + t[4].re) * a.re + (t[2].re + t[3].re) * b.re;
                const Lanes im = t[0].im + (t[1].im + t[4].im) * a.re + (t[2].im + t[3].im) * b.re;
                const Lanes re_part = (t[1].im - t[4].im) * a.im + (t[2].im - t[3].im) * b.im;
                const Lanes im_part = (t[1].re - t[4].re) * a.im + (t[2].re - t[3].re) * b.im;
                to[turn * gap] = (Point){re - re_part, im + im_part};
                to[(5 - turn) * gap] = (Point){re + re_part, im - im_part};
            }
        }
}

/* The power or the magnitude of each frequency of the real frames, from the transform of half the length. */
INLINE void untangle(const Mel *mel, const Root *roots, const Point *restrict points,
                     Lanes *restrict levels) {
    const Index half = mel->fft / 2;
    for (Index k = 0; k <= half; k++) {
        const Point *a = points + (k < half ? k : 0), *b = points + (k ? half - k : 0);
        const Lanes odd_re = a->im + b->im, odd_im = b->re - a->re;
        const Lanes re = a->re + b->re + (odd_re * roots[k].re - odd_im * roots[k].im);
        const Lanes im = a->im - b->im + (odd_re * roots[k].im + odd_im * roots[k].re);
        levels[k] = 0.25f * (re * re + im * im);
    }
    float *values = (float *)levels;
    if (mel->takes_magnitude)
        for (Index at = 0; at < (half + 1) * LANES; at++) values[at] = sqrtf(values[at]);
}

INLINE void store_bins(const Mel *mel, Index first, const Lanes *levels) {
    const Index frames = lesser(LANES, mel->frames - first);
    for (Index bin = 0; bin < mel->bins; bin++) {
        const float *weights = mel->weights + bin * mel->taps;
        Lanes sum = {0};
        for (Index tap = 0; tap < mel->taps; tap++) sum += levels[mel->starts[bin] + tap] * weights[tap];
        char *out = mel->out + first * mel->frame_stride + bin * mel->bin_stride;
        float sums[LANES];
        memcpy(sums, &sum, sizeof sums);
        if (frames == LANES && mel->frame_stride == sizeof(float)) memcpy(out, sums, sizeof sums);
        else
            for (Index lane = 0; lane < frames; lane++)
                memcpy(out + lane * mel->frame_stride, sums + lane, sizeof(float));
    }
}

INLINE void all_frames(const Mel *mel, const Root *roots, Point *points, Point *spare) {
    for (Index first = 0; first < mel->frames; first += LANES) {
        load_frames(mel, first, (Lanes *)points);
        for (Index done = 1, count = mel->fft / 2; count > 1; done = mel->fft / 2 / count) {
            if (count % 2) join_by(5, done, count /= 5, roots, points, spare);
            else join_by(2, done, count /= 2, roots, points, spare);
            Point *const joined = spare;
            spare = points, points = joined;
        }
        untangle(mel, roots, points, (Lanes *)spare);
        store_bins(mel, first, (const Lanes *)spare);
    }
}

static void portably(const Mel *mel, const Root *roots, Point *points, Point *spare) {
    all_frames(mel, roots, points, spare);
}

#ifdef X86_64
__attribute__((target("avx2"))) static void with_avx2(const Mel *mel, const Root *roots, Point *points,
                                                      Point *spare) {
    all_frames(mel, roots, points, spare);
}
#endif

int mel_spectrogram(const Mel *mel) {
    char *memory = malloc((size_t)mel->fft * (sizeof(Point) + sizeof(Root)) + VECTOR_BYTES);
    if (!memory) return 0;
    Point *points = (Point *)(memory + (VECTOR_BYTES - (uintptr_t)memory % VECTOR_BYTES));
    Root *roots = (Root *)(points + mel->fft);
    for (Index k = 0; k < mel->fft; k++) {
        const double angle = -2 * 3.141592653589793 * (double)k / (double)mel->fft;
        roots[k] = (Root){(float)cos(angle), (float)sin(angle)};
    }
    void (*run)(const Mel *, const Root *, Point *, Point *) = portably;
#ifdef X86_64
    if (__builtin_cpu_supports("avx2")) run = with_avx2;
#endif
    run(mel, roots, points, points + mel->fft / 2);
    free(memory);
    return 1;
}
#endif
