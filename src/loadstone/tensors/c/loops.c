/* Casts between float32, float16 and bfloat16, and the decoding of quantized values, with AVX2 and F16C.
 * casts.py and dequantize.py give the same bits with NumPy where `available` is false. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#define VECTOR __attribute__((target("avx2,f16c")))
#define INLINE static inline __attribute__((always_inline)) VECTOR

enum { FLOAT32, FLOAT16, BFLOAT16, KINDS };
enum { LANES = 8 };

static inline Py_ssize_t size_of(int kind) { return kind == FLOAT32 ? 4 : 2; }

INLINE __m256 load(const char *from, int kind) {
    if (kind == FLOAT32) return _mm256_loadu_ps((const float *)from);
    __m128i halves = _mm_loadu_si128((const __m128i *)from);
    if (kind == FLOAT16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

/* Rounds to the nearest, and a tie to the even one. */
INLINE void store(char *to, __m256 values, int kind) {
    if (kind == FLOAT32) {
        _mm256_storeu_ps((float *)to, values);
    } else if (kind == FLOAT16) {
        _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    } else {
        __m256i bits = _mm256_castps_si256(values);
        __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
        bits = _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7fff)), 16);
        __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
        bits = _mm256_blendv_epi8(bits, _mm256_set1_epi32(0x7fc0), is_nan);
        _mm_storeu_si128(
            (__m128i *)to, _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
    }
}

/* Gives the largest finite magnitude as its bits. Adding one to the exponent makes the others negative. */
INLINE int32_t cast_as(const char *from, int source, char *to, int target, Py_ssize_t count) {
    const int32_t exponent = 0x00800000;
    __m256i largest = _mm256_set1_epi32(exponent);
    for (Py_ssize_t i = 0; i < count; i += LANES) {
        __m256 values = load(from + i * size_of(source), source);
        __m256i magnitude = _mm256_and_si256(_mm256_castps_si256(values), _mm256_set1_epi32(0x7fffffff));
        largest = _mm256_max_epi32(largest, _mm256_add_epi32(magnitude, _mm256_set1_epi32(exponent)));
        store(to + i * size_of(target), values, target);
    }
    int32_t lanes[LANES], found = exponent;
    _mm256_storeu_si256((__m256i *)lanes, largest);
    for (int i = 0; i < LANES; i++) found = lanes[i] > found ? lanes[i] : found;
    return found - exponent;
}

/* Each pair of kinds gets a loop of its own. `count` is a multiple of LANES. */
static VECTOR int cast_lanes(const char *from, int source, char *to, int target, Py_ssize_t count) {
    static const int32_t rounds_to_infinity[KINDS] = {0x7f800000, 0x477ff000, 0x7f7f8000};
#define PAIR(a, b) \
    if (source == a && target == b) return cast_as(from, a, to, b, count) >= rounds_to_infinity[b];
    PAIR(FLOAT32, FLOAT16) PAIR(FLOAT32, BFLOAT16) PAIR(FLOAT16, FLOAT32)
    PAIR(FLOAT16, BFLOAT16) PAIR(BFLOAT16, FLOAT32) PAIR(BFLOAT16, FLOAT16)
    return 0;
}

static PyObject *cast(PyObject *module, PyObject *arguments) {
    Py_buffer from, to;
    int source, target, overflowed = 0;
    if (!PyArg_ParseTuple(arguments, "y*iw*i", &from, &source, &to, &target)) return NULL;
    Py_ssize_t count = from.len / size_of(source), whole = count - count % LANES;
    int fits = (unsigned)source < KINDS && (unsigned)target < KINDS && source != target &&
               to.len == count * size_of(target);
    if (fits && count) {
        Py_BEGIN_ALLOW_THREADS
        char rest[4 * LANES] = {0}, result[4 * LANES];
        memcpy(rest, (char *)from.buf + whole * size_of(source), (count - whole) * size_of(source));
        overflowed = cast_lanes(from.buf, source, to.buf, target, whole);
        overflowed |= cast_lanes(rest, source, result, target, LANES);
        memcpy((char *)to.buf + whole * size_of(target), result, (count - whole) * size_of(target));
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&from);
    PyBuffer_Release(&to);
    return fits ? PyBool_FromLong(overflowed) : PyErr_Format(PyExc_ValueError, "the buffers do not fit");
}

typedef struct {
    Py_buffer codes, table, scales, zeros, out;
    Py_ssize_t rows, width, group;
    int bits, high_first, kind;
} Decoding;

/* How a code becomes its value. A gather is slow, so the usual tables of 256 values are computed instead. */
enum { NIBBLES, GATHERED, SIGNED, OFFSET, E4M3 };

INLINE __m256 values_of(const uint8_t *codes, const float *table, int form) {
    __m128i bytes = _mm_loadl_epi64((const __m128i *)codes);
    if (form == GATHERED) return _mm256_i32gather_ps(table, _mm256_cvtepu8_epi32(bytes), 4);
    if (form == OFFSET) bytes = _mm_xor_si128(bytes, _mm_set1_epi8(-128));
    if (form != E4M3) return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
    /* Its bits, in the places that they have in float16, give a 256th of the value. */
    __m128i halves = _mm_and_si128(_mm_slli_epi16(_mm_cvtepi8_epi16(bytes), 7), _mm_set1_epi16(~0x4000));
    __m128i is_nan = _mm_cmpeq_epi16(_mm_and_si128(halves, _mm_set1_epi16(0x3f80)), _mm_set1_epi16(0x3f80));
    halves = _mm_xor_si128(halves, _mm_and_si128(is_nan, _mm_set1_epi16(0x3f80 ^ 0x7e00)));
    return _mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(256));
}

/* The form that gives every bit of the table. */
static VECTOR int form_of(const float *table) {
    uint8_t codes[256];
    float values[256];
    for (int i = 0; i < 256; i++) codes[i] = i;
    for (int form = SIGNED; form <= E4M3; form++) {
        for (int i = 0; i < 256; i += LANES) _mm256_storeu_ps(values + i, values_of(codes + i, table, form));
        if (!memcmp(values, table, sizeof values)) return form;
    }
    return GATHERED;
}

/* A group's 16 values are rounded once, and then looked up a byte at a time. Gives how many were written. */
INLINE Py_ssize_t nibbles_to_halves(const uint8_t *codes, int high_first, __m256 low, __m256 high, char *to,
                                    Py_ssize_t count, int kind) {
    char rounded[32];
    store(rounded, low, kind);
    store(rounded + 16, high, kind);
    __m128i apart = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    __m128i first = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)rounded), apart);
    __m128i second = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(rounded + 16)), apart);
    __m128i low_bytes = _mm_unpacklo_epi64(first, second), high_bytes = _mm_unpackhi_epi64(first, second);
    Py_ssize_t i = 0;
    for (; i + 16 <= count; i += 16) {
        __m128i bytes = _mm_loadl_epi64((const __m128i *)(codes + i / 2)), shifted = _mm_srli_epi16(bytes, 4);
        __m128i index = high_first ? _mm_unpacklo_epi8(shifted, bytes) : _mm_unpacklo_epi8(bytes, shifted);
        index = _mm_and_si128(index, _mm_set1_epi8(15));
        __m128i lows = _mm_shuffle_epi8(low_bytes, index), highs = _mm_shuffle_epi8(high_bytes, index);
        _mm_storeu_si128((__m128i *)(to + 2 * i), _mm_unpacklo_epi8(lows, highs));
        _mm_storeu_si128((__m128i *)(to + 2 * i + 16), _mm_unpackhi_epi8(lows, highs));
    }
    return i;
}

/* One group of one row. `count` is a multiple of LANES. */
INLINE void decode_as(const Decoding *job, const uint8_t *codes, float scale, float zero, char *to,
                      Py_ssize_t count, int form, int kind) {
    const float *table = job->table.buf;
    __m256 scales = _mm256_set1_ps(scale), zeros = _mm256_set1_ps(zero);
    __m256 low = _mm256_mul_ps(_mm256_sub_ps(_mm256_loadu_ps(table), zeros), scales);
    __m256 high = _mm256_mul_ps(_mm256_sub_ps(_mm256_loadu_ps(table + LANES), zeros), scales);
    __m256i shifts = job->high_first ? _mm256_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24)
                                     : _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
    Py_ssize_t i = 0;
    if (form == NIBBLES && kind != FLOAT32) i = nibbles_to_halves(codes, job->high_first, low, high, to, count, kind);
    for (; i < count; i += LANES) {
        __m256 values;
        if (form == NIBBLES) {
            int32_t word;
            memcpy(&word, codes + i / 2, 4);
            __m256i index = _mm256_srlv_epi32(_mm256_set1_epi32(word), shifts);
            values = _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, index), _mm256_permutevar8x32_ps(high, index),
                                      _mm256_castsi256_ps(_mm256_slli_epi32(index, 28)));
        } else {
            values = _mm256_mul_ps(_mm256_sub_ps(values_of(codes + i, table, form), zeros), scales);
        }
        store(to + i * size_of(kind), values, kind);
    }
}

INLINE void decode_rows_as(const Decoding *job, int form, int kind) {
    const float *scale = job->scales.buf, *zero = job->zeros.buf;
    const uint8_t *codes = job->codes.buf;
    char *to = job->out.buf;
    for (Py_ssize_t row = 0; row < job->rows; row++) {
        for (Py_ssize_t done = 0; done < job->width; done += job->group) {
            Py_ssize_t count = job->width - done < job->group ? job->width - done : job->group;
            decode_as(job, codes, *scale++, job->zeros.len ? *zero++ : 0, to, count, form, kind);
            codes += form == NIBBLES ? count / 2 : count;
            to += count * size_of(kind);
        }
    }
}

static VECTOR void decode_rows(const Decoding *job) {
    int form = job->bits == 4 ? NIBBLES : form_of(job->table.buf);
#define KIND(f, k) \
    if (form == f && job->kind == k) decode_rows_as(job, f, k);
#define FORM(f) KIND(f, FLOAT32) KIND(f, FLOAT16) KIND(f, BFLOAT16)
    FORM(NIBBLES) FORM(GATHERED) FORM(SIGNED) FORM(OFFSET) FORM(E4M3)
}

static int is_consistent(Decoding *job) {
    if ((unsigned)job->kind >= KINDS || (job->bits != 4 && job->bits != 8)) return 0;
    if (job->width <= 0 || job->group <= 0 || job->width % LANES || job->group % LANES) return 0;
    Py_ssize_t count = job->out.len / size_of(job->kind);
    job->rows = count / job->width;
    Py_ssize_t groups = job->rows * ((job->width - 1) / job->group + 1);
    return count % job->width == 0 && job->codes.len == count / 8 * job->bits && job->table.len == 4 << job->bits &&
           job->scales.len == 4 * groups && (job->zeros.len == 0 || job->zeros.len == job->scales.len);
}

static PyObject *decode(PyObject *module, PyObject *arguments) {
    Decoding job;
    if (!PyArg_ParseTuple(arguments, "y*ipy*y*y*nnw*i", &job.codes, &job.bits, &job.high_first, &job.table,
                          &job.scales, &job.zeros, &job.width, &job.group, &job.out, &job.kind))
        return NULL;
    int fits = is_consistent(&job);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        decode_rows(&job);
        Py_END_ALLOW_THREADS
    }
    Py_buffer *buffers[] = {&job.codes, &job.table, &job.scales, &job.zeros, &job.out};
    for (int i = 0; i < 5; i++) PyBuffer_Release(buffers[i]);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the buffers do not fit");
}

static PyMethodDef methods[] = {{"cast", cast, METH_VARARGS, NULL}, {"decode", decode, METH_VARARGS, NULL}, {NULL}};
/* Every processor with AVX2 has F16C. */
#define AVAILABLE __builtin_cpu_supports("avx2")
#else
static PyMethodDef methods[] = {{NULL}};
#define AVAILABLE 0
#endif

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_loops", NULL, 0, methods};

PyMODINIT_FUNC PyInit__loops(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddObjectRef(module, "available", AVAILABLE ? Py_True : Py_False) < 0) Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
