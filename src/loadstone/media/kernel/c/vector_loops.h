/* The arithmetic of the AVX2 and AVX-512 paths, written once for both.
 *
 * The including file defines Vector, BYTES, TARGET, V(operation), and the few functions whose
 * instructions differ. Both passes come down to one multiply-add of 16-bit pairs for each two taps.
 */
#include <string.h>

#define SUMS (BYTES / 4)     /* 32-bit sums in a vector. */
#define WINDOWS (BYTES / 32) /* Each 32 bytes of a vector are shuffled out of one window of 16 pixels. */

/* A window serves `group` neighbouring outputs with 16 / group taps each, and moves on by that many taps
 * `steps` times. The stronger the shrink, the further apart neighbours start, and the fewer share a window.
 * Where they start close together, one load of the window holds the pixels of several steps. */
typedef struct {
    Index group, steps, steps_a_load;
} Shape;

/* A horizontal pass, laid out for vectors. After this header come, for each vector, a shuffle and the
 * weights of each step, and then each window's start. */
typedef struct {
    Shape shape;
    Index vectors;
} Table;

static Index widest_spread(const Pass *pass, Index group) {
    Index widest = 0;
    for (Index x = 0; x < pass->outputs; x += group)
        widest = greater(widest, pass->starts[lesser(x + group, pass->outputs) - 1] - pass->starts[x]);
    return widest;
}

static Table plan_table(const Pass *pass) {
    Index group = 8;
    while (widest_spread(pass, group) + 16 / group > 16) group /= 2;
    const Index taps_a_step = 16 / group, steps = (pass->taps + taps_a_step - 1) / taps_a_step;
    const Shape shape = {group, steps, (16 - widest_spread(pass, group)) / taps_a_step};
    return (Table){shape, round_up(pass->outputs, 2 * SUMS) / (group * WINDOWS)};
}

static size_t table_size(const Pass *pass) {
    const Table table = plan_table(pass);
    return BYTES +
           (size_t)table.vectors * ((size_t)(1 + table.shape.steps) * BYTES + WINDOWS * sizeof(int32_t));
}

static void fill_table(const Pass *pass, void *zeroed) {
    const Table table = *(Table *)zeroed = plan_table(pass);
    const Index slots = BYTES / 2, taps_a_step = 16 / table.shape.group;
    int16_t *vectors = (int16_t *)zeroed + slots;
    int32_t *starts = (int32_t *)(vectors + table.vectors * (1 + table.shape.steps) * slots);
    for (Index x = 0, window = 0; x < pass->outputs; window++) {
        int16_t *slot = vectors + window / WINDOWS * (1 + table.shape.steps) * slots + window % WINDOWS * 16;
        starts[window] = pass->starts[x];
        for (const Index end = lesser(x + table.shape.group, pass->outputs); x < end;
             x++, slot += taps_a_step) {
            const int16_t *weights = pass->weights + x * pass->taps;
            for (Index tap = 0; tap < taps_a_step; tap++) {
                /* The sign bit makes the shuffle write a zero, which widens the pixel to 16 bits. */
                slot[tap] = (int16_t)(INT16_MIN + pass->starts[x] - starts[window] + tap);
                for (Index step = 0; step * taps_a_step + tap < pass->taps; step++)
                    slot[(1 + step) * slots + tap] = weights[step * taps_a_step + tap];
            }
        }
    }
}

typedef struct {
    Vector red, green, blue;
} Sums;

typedef struct {
    const Vector *vector;
    const int32_t *starts;
    const uint8_t *row;
    Index pitch;
    const uint8_t *upcoming;
    Index upcoming_step;
} Cursor;

TARGET INLINE Vector weigh(Vector sum, Vector window, Vector shuffle, Vector weights) {
    sum = V(add_epi32)(sum, V(madd_epi16)(V(shuffle_epi8)(window, shuffle), weights));
    SETTLE(sum);
    return sum;
}

/* The next vector of the table: `group` outputs a window, each spread over 8 / group sums. */
TARGET INLINE Sums sums_of_8(Cursor *at, Shape shape) {
    const Index taps_a_step = 16 / shape.group;
    Sums sums = {zero(), zero(), zero()};
    for (Index first = 0; first < shape.steps; first += shape.steps_a_load) {
        const uint8_t *row = at->row + first * taps_a_step;
        const Vector red = load_windows(row, at->starts), green = load_windows(row + at->pitch, at->starts);
        const Vector blue = load_windows(row + 2 * at->pitch, at->starts);
        for (Index step = 0; step < shape.steps_a_load && first + step < shape.steps; step++) {
            const Vector shuffle = V(add_epi16)(at->vector[0], V(set1_epi16)((int16_t)(step * taps_a_step)));
            const Vector weights = at->vector[1 + first + step];
            sums.red = weigh(sums.red, red, shuffle, weights);
            sums.green = weigh(sums.green, green, shuffle, weights);
            sums.blue = weigh(sums.blue, blue, shuffle, weights);
        }
    }
    at->vector += 1 + shape.steps;
    at->starts += WINDOWS;
    _mm_prefetch((const char *)at->upcoming, _MM_HINT_T1);
    at->upcoming += at->upcoming_step;
    return sums;
}

#define FOLD(name, half)                                                                                     \
    TARGET INLINE Sums name(Cursor *at, Shape shape) {                                                       \
        const Sums a = half(at, shape);                                                                      \
        const Sums b = half(at, shape);                                                                      \
        return (Sums){add_pairs(a.red, b.red), add_pairs(a.green, b.green), add_pairs(a.blue, b.blue)};      \
    }
FOLD(sums_of_4, sums_of_8)
FOLD(sums_of_2, sums_of_4)
FOLD(sums_of_1, sums_of_2)

/* One whole sum for each of the next outputs. */
TARGET INLINE Sums next_sums(Cursor *at, Shape shape) {
    if (shape.group == 8) return sums_of_8(at, shape);
    if (shape.group == 4) return sums_of_4(at, shape);
    return shape.group == 2 ? sums_of_2(at, shape) : sums_of_1(at, shape);
}

TARGET INLINE Vector narrow(Vector a, Vector b, Vector half, Vector shift) {
    return V(packs_epi32)(V(srav_epi32)(V(add_epi32)(a, half), shift),
                          V(srav_epi32)(V(add_epi32)(b, half), shift));
}

TARGET INLINE void horizontal_by(Shape shape, const Pass *pass, Cursor at, uint8_t *to, Index pitch) {
    const Vector half = V(set1_epi32)(1 << (pass->precision - 1)), shift = V(set1_epi32)(pass->precision);
    for (const uint8_t *end = to + pass->outputs; to < end; to += 2 * SUMS) {
        const Sums a = next_sums(&at, shape);
        const Sums b = next_sums(&at, shape);
        store_levels(to, narrow(a.red, b.red, half, shift));
        store_levels(to + pitch, narrow(a.green, b.green, half, shift));
        store_levels(to + 2 * pitch, narrow(a.blue, b.blue, half, shift));
    }
}

TARGET static void horizontal(const Pass *pass, const void *filled, const uint8_t *from, Index from_pitch,
                              uint8_t *to, Index pitch, Upcoming upcoming) {
    const Table *table = filled;
    const Index group = table->shape.group, steps = table->shape.steps, reuse = table->shape.steps_a_load;
    const Vector *vectors = (const Vector *)filled + 1;
    const Cursor at = {vectors,        (const int32_t *)(vectors + table->vectors * (1 + steps)),
                       from,           from_pitch,
                       upcoming.start, upcoming.bytes / table->vectors};
    /* Constants let the compiler unroll the common cases. */
    if (group == 8 && steps == 2 && reuse >= 2) horizontal_by((Shape){8, 2, 2}, pass, at, to, pitch);
    else if (group == 8 && steps == 3 && reuse >= 3) horizontal_by((Shape){8, 3, 3}, pass, at, to, pitch);
    else if (group == 8 && steps == 3 && reuse == 2) horizontal_by((Shape){8, 3, 2}, pass, at, to, pitch);
    else if (group == 8 && steps == 4 && reuse >= 2) horizontal_by((Shape){8, 4, 2}, pass, at, to, pitch);
    else if (group == 8) horizontal_by((Shape){8, steps, 1}, pass, at, to, pitch);
    else if (group == 4 && steps == 3) horizontal_by((Shape){4, 3, 1}, pass, at, to, pitch);
    else if (group == 4 && steps == 4) horizontal_by((Shape){4, 4, 1}, pass, at, to, pitch);
    else if (group == 4 && steps == 6) horizontal_by((Shape){4, 6, 1}, pass, at, to, pitch);
    else if (group == 4) horizontal_by((Shape){4, steps, 1}, pass, at, to, pitch);
    else if (group == 2) horizontal_by((Shape){2, steps, 1}, pass, at, to, pitch);
    else horizontal_by((Shape){1, steps, 1}, pass, at, to, pitch);
}

TARGET INLINE void vertical_by(Index taps, const uint8_t *const *restrict rows,
                               const int16_t *restrict weights, int precision, uint8_t *restrict to,
                               Index bytes) {
    const Vector half = V(set1_epi32)(1 << (precision - 1)), shift = V(set1_epi32)(precision);
    for (Index x = 0; x < bytes; x += BYTES) {
        Vector a = zero(), b = zero(), c = zero(), d = zero();
        for (Index tap = 0; tap < taps; tap += 2) {
            int32_t both;
            memcpy(&both, weights + tap, 4);
            const Vector pair = V(set1_epi32)(both);
            const Vector upper = *(const Vector *)(rows[tap] + x),
                         lower = *(const Vector *)(rows[tap + 1] + x);
            const Vector left = V(unpacklo_epi8)(upper, lower), right = V(unpackhi_epi8)(upper, lower);
            a = V(add_epi32)(a, V(madd_epi16)(V(unpacklo_epi8)(left, zero()), pair));
            b = V(add_epi32)(b, V(madd_epi16)(V(unpackhi_epi8)(left, zero()), pair));
            c = V(add_epi32)(c, V(madd_epi16)(V(unpacklo_epi8)(right, zero()), pair));
            d = V(add_epi32)(d, V(madd_epi16)(V(unpackhi_epi8)(right, zero()), pair));
        }
        *(Vector *)(to + x) = V(packus_epi16)(narrow(a, b, half, shift), narrow(c, d, half, shift));
    }
}

TARGET static void vertical(const uint8_t *const *rows, const int16_t *weights, Index taps, int precision,
                            uint8_t *to, Index bytes) {
    if (taps == 4) vertical_by(4, rows, weights, precision, to, bytes);
    else if (taps == 6) vertical_by(6, rows, weights, precision, to, bytes);
    else if (taps == 8) vertical_by(8, rows, weights, precision, to, bytes);
    else vertical_by(taps, rows, weights, precision, to, bytes);
}
