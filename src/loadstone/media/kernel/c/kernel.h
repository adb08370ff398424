/* The pixel kernel. program.py says what a pass and a sink mean, and reference.py does the same in NumPy.
 *
 *   module.c    checks every size that comes from Python
 *   pipeline.c  streams rows through the passes, so that they stay in the cache
 *   weights.c   makes the weights of a resize
 *   png.c       undoes the row filters of PNG
 *   mel.c       makes the mel spectrogram of audio
 *   portable.c, avx2.c, avx512.c, avx512vnni.c  the loops over one row
 */
#ifndef LOADSTONE_KERNEL_H
#define LOADSTONE_KERNEL_H

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define X86_64
#endif

#if defined(__SANITIZE_ADDRESS__) /* Every unrolled loop, instrumented, would take a minute to compile. */
#define INLINE static inline
#elif defined(_MSC_VER) && !defined(__clang__)
#define INLINE static __forceinline
#else
#define INLINE static inline __attribute__((always_inline))
#endif

#ifdef __GNUC__ /* And clang. Other compilers leave the mel spectrogram to NumPy. */
#define HAS_VECTOR_TYPES
#endif

#define MAX_PATHS 4
#define MAX_PASSES 16
#define VECTOR_BYTES 64  /* The widest vector. Working rows are aligned to it and have that much to spare. */
#define TURNED_BYTES 256 /* How much of each stored line is transposed at a time in a turned image. */
#define SCALE_LANES 34   /* The 16-bit values in the widest vector, from any of three channels on. */

typedef ptrdiff_t Index;
typedef enum { AS_FLOAT32, AS_BFLOAT16, AS_FLOAT16, AS_UINT8, TYPE_COUNT } Type;

typedef struct {
    const uint8_t *pixels;
    Index width, height;
    Index row_stride, pixel_stride, channel_stride;
} Image;

typedef struct {
    int vertical, precision, source;
    Index outputs, taps;
    const int32_t *starts;
    const int16_t *weights;
    const int16_t *low_bytes; /* NULL, or each whole weight is 256 times that in `weights`, plus this. */
} Pass;

typedef struct {
    uint8_t *out; /* NULL where a stage has no sink. */
    Type type;
    int interleaved, streaming;
    Index run_height, run_width, bands, columns;
    const int64_t *band_offsets, *column_offsets;
    Index channel_stride, copies, copy_stride;
} Sink;

/* Level x of a channel becomes (x - offset) / divisor * factor. */
typedef struct {
    float offsets[3], divisors[3], factors[3];
} Constants;

typedef struct {
    Image image;
    int pass_count;
    Pass passes[MAX_PASSES];
    Sink sinks[MAX_PASSES + 1]; /* By stage. */
    Constants constants;
} Program;

/* How the levels of a run become output values. Its channels take turns if the period is 3. */
typedef struct {
    Type type;
    int streaming, period;
    float offsets[SCALE_LANES], divisors[SCALE_LANES], factors[SCALE_LANES]; /* By place in the run. */
    union {
        float wide[256];
        uint16_t narrow[256];
    } tables[3];
} Scale;

/* Memory that will be read soon. Loops that wait on arithmetic fetch it meanwhile. */
typedef struct {
    const uint8_t *start;
    Index bytes;
} Upcoming;

/* A working row is three planes, `pitch` bytes apart. Loops may overrun its width into the spare bytes,
 * but touch no byte of the caller's beyond those asked for. */
typedef struct {
    const char *name;
    /* Planes from pixels of `step` bytes, 3 or 4. */
    void (*split)(const uint8_t *pixels, Index step, Index width, uint8_t *row, Index pitch);
    void (*join)(const uint8_t *row, Index pitch, Index width, uint8_t *pixels);
    /* to[j * pitch + i] = from[i * stride + j], for i below `lines` and j below `bytes`. */
    void (*transpose)(const uint8_t *from, Index stride, Index lines, Index bytes, uint8_t *to, Index pitch);
    /* The size of a pass's weights as `horizontal` wants them, and filling that in. NULL if it needs none. */
    size_t (*table_size)(const Pass *pass);
    void (*fill_table)(const Pass *pass, void *table);
    void (*horizontal)(const Pass *pass, const void *table, const uint8_t *from, Index from_pitch,
                       uint8_t *to, Index to_pitch, Upcoming upcoming);
    /* The first `high` weights count 256 times. It and `taps` are even, and `bytes` is of whole vectors. */
    void (*vertical)(const uint8_t *const *rows, const int16_t *weights, Index high, Index taps,
                     int precision, uint8_t *to, Index bytes);
    void (*convert)(const uint8_t *levels, Index count, const Scale *scale, uint8_t *out);
    /* As memcpy, but past the cache where it can. */
    void (*stream)(const uint8_t *from, Index bytes, uint8_t *to);
    /* Make streamed stores visible to other threads. NULL if there are none. */
    void (*flush)(void);
    int reconverts; /* Whether making float32 anew for each copy is faster than copying it. */
} Loops;

/* Frames of `samples`, `hop` apart, under `window`, filled up to `fft` values with zeros. That is even,
 * with no factors but 2 and 5. Bin i weighs `taps` frequencies from starts[i] on. `out` takes floats, and
 * its strides are in bytes. */
typedef struct {
    const float *samples, *window, *weights;
    const int32_t *starts;
    char *out;
    Index frames, hop, window_length, fft, bins, taps, frame_stride, bin_stride;
    int takes_magnitude;
} Mel;

extern const Loops portable_loops, avx2_loops, avx512_loops, avx512vnni_loops;

INLINE Index size_of_type(Type type) { return type == AS_FLOAT32 ? 4 : type == AS_UINT8 ? 1 : 2; }
INLINE Index round_up(Index value, Index unit) { return (value + unit - 1) / unit * unit; }
INLINE Index lesser(Index a, Index b) { return a < b ? a : b; }
INLINE Index greater(Index a, Index b) { return a > b ? a : b; }

/* Fill `found` with the loops that this processor can run, best first, and return how many. */
int usable_loops(const Loops *found[MAX_PATHS]);

void init_scale(Scale *scale, const Sink *sink, const Constants *constants, int first_channel);

/* Fill share number `part`, of `parts`, of each sink. Returns 0 if memory ran out. */
int run_program(const Program *program, const Loops *loops, Index part, Index parts);

/* Fill `starts`, and `weights` as (outputs, taps). Returns the taps, or 0 if that is more than `room`. */
Index resize_weights(Index inputs, Index outputs, int radius, int32_t *starts, double *weights, Index room);

/* Write `rows` rows of `bytes` after the row `above`. In `from`, each follows the number of its filter.
 * A pixel has `step` bytes. Returns 0 at a number that is no filter. */
int unfilter_rows(const uint8_t *from, uint8_t *above, Index rows, Index bytes, Index step);

/* Returns 0 if memory ran out. */
int mel_spectrogram(const Mel *mel);

#endif
