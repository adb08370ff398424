/* The boundary with Python. Nothing is read or written until every size and offset has been checked. */
#include <Python.h>
#include <math.h>
#include <string.h>

#include "kernel.h"

#define MAX_SIDE ((Index)1 << 28) /* Keeps the arithmetic on sides far from overflow. */
#define MAX_BUFFERS (2 + 3 * MAX_PASSES + 3 * (MAX_PASSES + 1))

/* One call's arguments. Tables of offsets are copied, so no other thread can change them once checked. */
typedef struct {
    Program program;
    Index widths[MAX_PASSES + 1], heights[MAX_PASSES + 1];
    Py_buffer buffers[MAX_BUFFERS];
    void *copies[MAX_BUFFERS];
    int buffer_count;
} Call;

static int refuse(const char *reason) {
    PyErr_SetString(PyExc_ValueError, reason);
    return 0;
}

static Py_buffer *hold(Call *call, PyObject *object, int flags) {
    Py_buffer *buffer = &call->buffers[call->buffer_count];
    if (PyObject_GetBuffer(object, buffer, flags) < 0) return NULL;
    call->buffer_count++;
    return buffer;
}

/* A private copy of a contiguous array of `dimensions` axes, whose lengths go to `shape`. */
static const void *copy_array(Call *call, PyObject *object, Index item_size, int dimensions, Index *shape) {
    const Py_buffer *buffer = hold(call, object, PyBUF_C_CONTIGUOUS);
    if (!buffer) return NULL;
    if (buffer->itemsize != item_size || buffer->ndim != dimensions || buffer->len < 1) {
        refuse("a table is empty, or has the wrong dtype or number of axes");
        return NULL;
    }
    for (int axis = 0; axis < dimensions; axis++) shape[axis] = buffer->shape[axis];
    void *copy = call->copies[call->buffer_count - 1] = PyMem_Malloc((size_t)buffer->len);
    if (!copy) return PyErr_NoMemory();
    return memcpy(copy, buffer->buf, (size_t)buffer->len);
}

static int read_image(Call *call, PyObject *object) {
    const Py_buffer *buffer = hold(call, object, PyBUF_STRIDES);
    if (!buffer) return 0;
    if (buffer->itemsize != 1 || buffer->ndim != 3 || buffer->shape[2] != 3)
        return refuse("the image is not uint8 of (height, width, 3)");
    const Index height = call->heights[0] = buffer->shape[0], width = call->widths[0] = buffer->shape[1];
    if (lesser(width, height) < 1 || greater(width, height) > MAX_SIDE)
        return refuse("the image is empty or too large");
    const Py_ssize_t *strides = buffer->strides;
    call->program.image = (Image){buffer->buf, width, height, strides[0], strides[1], strides[2]};
    return 1;
}

static int read_constants(Call *call, PyObject *object) {
    Index shape[2];
    const float *values = copy_array(call, object, sizeof(float), 2, shape);
    if (!values) return 0;
    if (shape[0] != 3 || shape[1] != 3) return refuse("the constants are not of the shape (3, 3)");
    for (int at = 0; at < 9; at++)
        if (!isfinite(values[at]) || (at >= 3 && values[at] == 0))
            return refuse("the constants give no number");
    memcpy(&call->program.constants, values, sizeof(Constants));
    return 1;
}

static int read_pass(Call *call, PyObject *fields) {
    const int at = call->program.pass_count++;
    Pass *pass = &call->program.passes[at];
    PyObject *starts, *weights, *low_bytes;
    Index shape[2];
    if (!PyArg_ParseTuple(fields, "pOOiiO", &pass->vertical, &starts, &weights, &pass->precision,
                          &pass->source, &low_bytes))
        return 0;
    if (pass->source < 0 || pass->source > at) return refuse("a pass reads a stage that is not before it");
    const Index width = call->widths[pass->source], height = call->heights[pass->source];
    if (!(pass->starts = copy_array(call, starts, sizeof(int32_t), 1, &pass->outputs))) return 0;
    if (!(pass->weights = copy_array(call, weights, sizeof(int16_t), 2, shape))) return 0;
    if (shape[0] != pass->outputs || pass->outputs > MAX_SIDE)
        return refuse("a pass's weights do not match its starts");
    if (pass->precision < 1 || pass->precision > 30) return refuse("a pass's precision is not from 1 to 30");
    pass->taps = shape[1];
    if (low_bytes != Py_None && !(pass->low_bytes = copy_array(call, low_bytes, sizeof(int16_t), 2, shape)))
        return 0;
    if (shape[0] != pass->outputs || shape[1] != pass->taps)
        return refuse("a pass's low bytes do not match its weights");
    const Index inputs = pass->vertical ? height : width;
    for (Index i = 0; i < pass->outputs; i++)
        if (pass->starts[i] < (i ? pass->starts[i - 1] : 0) || pass->starts[i] > inputs - pass->taps)
            return refuse("a pass's windows go backwards or leave the image");
    call->widths[at + 1] = pass->vertical ? width : pass->outputs;
    call->heights[at + 1] = pass->vertical ? pass->outputs : height;
    return 1;
}

/* Take `count` times `each` elements from `room`, if they are there. */
static int take(int64_t *room, int64_t count, int64_t each) {
    if (count < 0 || each < 0 || (count && each > *room / count)) return 0;
    *room -= count * each;
    return 1;
}

static int take_largest(int64_t *room, const int64_t *offsets, Index count) {
    int64_t largest = 0;
    for (Index i = 0; i < count; i++) {
        if (offsets[i] < 0) return 0;
        if (offsets[i] > largest) largest = offsets[i];
    }
    return take(room, 1, largest);
}

static int check_sink(const Sink *sink, Index width, Index height, int64_t room) {
    if (width % sink->columns || width / sink->columns != sink->run_width || height % sink->bands ||
        height / sink->bands != sink->run_height)
        return refuse("a sink's runs do not cover the image");
    if (sink->copies < 1 || sink->copies > MAX_SIDE) return refuse("a sink has no copies, or too many");
    if (!take_largest(&room, sink->band_offsets, sink->bands) ||
        !take_largest(&room, sink->column_offsets, sink->columns) ||
        !take(&room, sink->interleaved ? 0 : 2, sink->channel_stride) ||
        !take(&room, sink->copies - 1, sink->copy_stride) ||
        !take(&room, sink->run_height, (sink->interleaved ? 3 : 1) * sink->run_width))
        return refuse("a sink reaches outside its array");
    return 1;
}

static int read_sink(Call *call, PyObject *fields) {
    Sink sink = {0};
    PyObject *out, *bands, *columns;
    int after, type;
    if (!PyArg_ParseTuple(fields, "iOnnOOnnnpip", &after, &out, &sink.run_height, &sink.run_width, &bands,
                          &columns, &sink.channel_stride, &sink.copies, &sink.copy_stride, &sink.interleaved,
                          &type, &sink.streaming))
        return 0;
    if (after < 0 || after > call->program.pass_count || call->program.sinks[after].out)
        return refuse("a sink follows no pass, or one that has a sink already");
    if (type < 0 || type >= TYPE_COUNT) return refuse("a sink has an unknown type");
    sink.type = (Type)type;
    const Py_buffer *buffer = hold(call, out, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
    if (!buffer) return 0;
    if (!(sink.band_offsets = copy_array(call, bands, sizeof(int64_t), 1, &sink.bands))) return 0;
    if (!(sink.column_offsets = copy_array(call, columns, sizeof(int64_t), 1, &sink.columns))) return 0;
    if (!check_sink(&sink, call->widths[after], call->heights[after], buffer->len / size_of_type(sink.type)))
        return 0;
    sink.out = buffer->buf;
    call->program.sinks[after] = sink;
    return 1;
}

static int read_each(Call *call, PyObject *tuple, Index most, int (*read_one)(Call *, PyObject *)) {
    if (PyTuple_Size(tuple) > most) return refuse("there are too many passes or sinks");
    for (Index i = 0; i < PyTuple_Size(tuple); i++) {
        PyObject *fields = PyTuple_GetItem(tuple, i);
        if (!PyTuple_Check(fields)) return refuse("a pass or a sink is not a tuple");
        if (!read_one(call, fields)) return 0;
    }
    return 1;
}

/* Asking the processor is slow in a virtual machine, so it is done once, on import. */
static const Loops *usable[MAX_PATHS];
static int usable_count;

static int run_call(Call *call, PyObject *arguments) {
    PyObject *image, *passes, *sinks, *constants;
    const char *path;
    int part, parts, done, at = 0;
    if (!PyArg_ParseTuple(arguments, "sOO!O!Oii", &path, &image, &PyTuple_Type, &passes, &PyTuple_Type,
                          &sinks, &constants, &part, &parts))
        return 0;
    while (at < usable_count && strcmp(usable[at]->name, path)) at++;
    if (at == usable_count) return refuse("this processor cannot run that path");
    if (part < 0 || part >= parts) return refuse("the part is not one of the parts");
    if (!read_image(call, image) || !read_constants(call, constants) ||
        !read_each(call, passes, MAX_PASSES, read_pass) || !read_each(call, sinks, MAX_PASSES + 1, read_sink))
        return 0;
    Py_BEGIN_ALLOW_THREADS
    done = run_program(&call->program, usable[at], part, parts);
    Py_END_ALLOW_THREADS
    if (!done) PyErr_NoMemory();
    return done;
}

/* Do `work`, and release what it holds. */
static PyObject *with_call(int (*work)(Call *, PyObject *), PyObject *arguments) {
    Call *call = PyMem_Calloc(1, sizeof *call);
    if (!call) return PyErr_NoMemory();
    const int done = work(call, arguments);
    for (int i = 0; i < call->buffer_count; i++) {
        PyBuffer_Release(&call->buffers[i]);
        PyMem_Free(call->copies[i]);
    }
    PyMem_Free(call);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    (void)module;
    return with_call(run_call, arguments);
}

#ifdef HAS_VECTOR_TYPES
#define FFT_MULTIPLE 100000000000000 /* Its divisors have no factors but 2 and 5. */

static int mel_call(Call *call, PyObject *arguments) {
    PyObject *sound, *window, *starts, *weights, *target;
    Mel mel;
    Index shape[2];
    int done;
    if (!PyArg_ParseTuple(arguments, "OOnnOOpO", &sound, &window, &mel.hop, &mel.fft, &starts, &weights,
                          &mel.takes_magnitude, &target))
        return 0;
    const Py_buffer *samples = hold(call, sound, PyBUF_C_CONTIGUOUS);
    const Py_buffer *out = samples ? hold(call, target, PyBUF_STRIDES | PyBUF_WRITABLE) : NULL;
    if (!out || !(mel.window = copy_array(call, window, sizeof(float), 1, &mel.window_length)) ||
        !(mel.starts = copy_array(call, starts, sizeof(int32_t), 1, &mel.bins)) ||
        !(mel.weights = copy_array(call, weights, sizeof(float), 2, shape)))
        return 0;
    if (mel.hop < 1 || mel.fft < mel.window_length || mel.fft % 2 || mel.fft > MAX_SIDE ||
        FFT_MULTIPLE % mel.fft)
        return refuse("the hop, the window and the transform do not fit each other");
    mel.taps = shape[1];
    for (Index bin = 0; bin < mel.bins; bin++)
        if (shape[0] != mel.bins || mel.starts[bin] < 0 || mel.starts[bin] > mel.fft / 2 + 1 - mel.taps)
            return refuse("a filter leaves the spectrum");
    if (out->itemsize != sizeof(float) || out->ndim != 2 || out->shape[1] != mel.bins)
        return refuse("out is not float32 of (frames, bins)");
    const Index spare = samples->len / (Index)sizeof(float) - mel.window_length;
    mel.frames = out->shape[0];
    if ((uintptr_t)samples->buf % sizeof(float) ||
        (mel.frames && (spare < 0 || mel.frames - 1 > spare / mel.hop)))
        return refuse("the samples do not fill the frames");
    mel.samples = samples->buf, mel.out = out->buf;
    mel.frame_stride = out->strides[0], mel.bin_stride = out->strides[1];
    Py_BEGIN_ALLOW_THREADS
    done = mel_spectrogram(&mel);
    Py_END_ALLOW_THREADS
    if (!done) PyErr_NoMemory();
    return done;
}

static PyObject *mel(PyObject *module, PyObject *arguments) {
    (void)module;
    return with_call(mel_call, arguments);
}
#endif

static PyObject *weigh(PyObject *module, PyObject *arguments) {
    (void)module;
    Py_buffer starts, weights;
    Py_ssize_t inputs;
    int radius;
    if (!PyArg_ParseTuple(arguments, "niw*w*", &inputs, &radius, &starts, &weights)) return NULL;
    const Index outputs = starts.len / 4;
    const int is_aligned = (uintptr_t)starts.buf % 4 == 0 && (uintptr_t)weights.buf % 8 == 0;
    Index taps = 0;
    if (is_aligned && lesser(inputs, outputs) > 0 && greater(inputs, outputs) <= MAX_SIDE && radius > 0)
        taps = resize_weights(inputs, outputs, radius, starts.buf, weights.buf, weights.len / 8);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&weights);
    if (!taps) refuse("the weights do not fit their array");
    return taps ? PyLong_FromSsize_t(taps) : NULL;
}

static PyObject *unfilter(PyObject *module, PyObject *arguments) {
    (void)module;
    Py_buffer from, out;
    Py_ssize_t bytes, step;
    if (!PyArg_ParseTuple(arguments, "y*w*nn", &from, &out, &bytes, &step)) return NULL;
    int done = 0;
    if (step < 1 || step > 8 || step == 5 || step == 7 || bytes < step || bytes % step || bytes > out.len ||
        from.len % (bytes + 1) || from.len / (bytes + 1) >= out.len / bytes) {
        refuse("the rows do not fit their array");
    } else {
        Py_BEGIN_ALLOW_THREADS
        done = unfilter_rows(from.buf, out.buf, from.len / (bytes + 1), bytes, step);
        Py_END_ALLOW_THREADS
        if (!done) refuse("a row names an unknown filter");
    }
    PyBuffer_Release(&from);
    PyBuffer_Release(&out);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *paths(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *names = PyTuple_New(usable_count);
    for (int i = 0; names && i < usable_count; i++) {
        PyObject *name = PyUnicode_FromString(usable[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"run", run, METH_VARARGS,
     "run(path, image, passes, sinks, constants, part, parts): fill a share of the sinks."},
    {"weigh", weigh, METH_VARARGS,
     "weigh(inputs, radius, starts, weights): fill the weights of a resize, and return their taps."},
    {"unfilter", unfilter, METH_VARARGS,
     "unfilter(rows, out, bytes, step): undo PNG's filters, into the rows of out after its first."},
#ifdef HAS_VECTOR_TYPES
    {"mel", mel, METH_VARARGS,
     "mel(samples, window, hop, fft, starts, weights, takes_magnitude, out): fill (frames, bins)."},
#endif
    {"paths", paths, METH_NOARGS, "The paths that this processor can run, best first."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    usable_count = usable_loops(usable);
    return PyModuleDef_Init(&definition);
}
