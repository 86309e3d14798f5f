/* One pass over a tensor in host memory: its statistics and its sketch, which sketch.py defines. */
#include "_elements.h"

enum { BUCKETS = 31, PERIOD = BUCKETS * 1021, STRETCH = SEGMENT / BUCKETS * BUCKETS, LANES = 8 };

typedef struct {
    double max, min, sum, squares;
    int64_t nan, positive_inf, negative_inf, masked;
    double buckets[BUCKETS];
} Profile;

INLINE void leave_out(double *restrict x, int count, double floor, Profile *restrict found) {
    for (int i = 0; i < count; i++) {
        found->nan += x[i] != x[i];
        found->positive_inf += x[i] == INFINITY;
        found->negative_inf += x[i] == -INFINITY;
        found->masked += (x[i] <= floor) & (x[i] > -INFINITY);
        x[i] = (x[i] > floor) & (x[i] < INFINITY) ? x[i] : 0;
    }
}

/* Each lane takes every eighth element, so the compiler can make one vector of them without reordering a sum. */
typedef struct {
    double high[LANES], low[LANES], sum[LANES], squares[LANES];
} Lanes;

INLINE void add_to_lane(Lanes *restrict lanes, int lane, double x) {
    lanes->high[lane] = x > lanes->high[lane] ? x : lanes->high[lane];
    lanes->low[lane] = x < lanes->low[lane] ? x : lanes->low[lane];
    lanes->sum[lane] += x;
    lanes->squares[lane] += x * x;
}

/* Whether the stretch holds an element that the sketch leaves out. */
INLINE int add_stretch(const double *restrict x, int count, double floor, Profile *found) {
    Lanes lanes = {0};
    for (int lane = 0; lane < LANES; lane++) lanes.high[lane] = lanes.low[lane] = x[0];
    int whole = count / LANES * LANES;
    for (int i = 0; i < whole; i += LANES)
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++) add_to_lane(&lanes, lane, x[i + lane]);
    for (int i = whole; i < count; i++) add_to_lane(&lanes, 0, x[i]);
    double sum = 0, low = INFINITY;
    for (int lane = 0; lane < LANES; lane++) {
        found->max = lanes.high[lane] > found->max ? lanes.high[lane] : found->max;
        low = lanes.low[lane] < low ? lanes.low[lane] : low;
        sum += lanes.sum[lane];
        found->squares += lanes.squares[lane];
    }
    found->min = low < found->min ? low : found->min;
    found->sum += sum;
    return !isfinite(sum) || low <= floor;
}

FOR_EACH_CPU static void scan(const void *data, int code, Py_ssize_t count, const double *signs, Profile *found) {
    const double floor = strchr("eEfd", code) ? MASK_CEILING : -INFINITY;
    double x[SEGMENT];
    for (Py_ssize_t block = 0; block * PERIOD < count; block++) {
        double columns[STRETCH] = {0};
        Py_ssize_t length = count - block * PERIOD < PERIOD ? count - block * PERIOD : PERIOD;
        for (Py_ssize_t start = 0; start < length; start += STRETCH) {
            int n = length - start < STRETCH ? (int)(length - start) : STRETCH;
            widen(data, code, block * PERIOD + start, n, x);
            if (add_stretch(x, n, floor, found)) leave_out(x, n, floor, found);
            for (int i = 0; i < n; i++) columns[i] += x[i] * signs[start + i];
        }
        const double *outer = signs + PERIOD + block * BUCKETS % PERIOD;
        for (int row = 0; row < STRETCH; row += BUCKETS)
            for (int i = 0; i < BUCKETS; i++) found->buckets[i] += columns[row + i] * outer[i];
    }
    if (found->nan) found->max = found->min = NAN;
}

/* It takes an address because the buffer protocol would need Tensor.numpy(), after which PyTorch refuses to resize
 * the storage, as FSDP must. */
static PyObject *profile(PyObject *module, PyObject *args) {
    unsigned long long address;
    int code;
    Py_ssize_t count;
    Py_buffer signs;
    if (!PyArg_ParseTuple(args, "KCny*", &address, &code, &count, &signs)) return NULL;
    Profile found = {.max = -INFINITY, .min = INFINITY};
    int is_valid = address && element_size(code) && count > 0 && signs.len == 2 * PERIOD * sizeof(double);
    if (is_valid) {
        Py_BEGIN_ALLOW_THREADS
        scan((const void *)(uintptr_t)address, code, count, signs.buf, &found);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&signs);
    if (!is_valid) return PyErr_Format(PyExc_ValueError, "no elements, an unknown element code, or other signs");
    return PyBytes_FromStringAndSize((const char *)&found, sizeof found);
}

static PyMethodDef methods[] = {
    {"profile", profile, METH_VARARGS, "The bytes of a Profile, for `count` contiguous elements."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_sketch", .m_methods = methods};

PyMODINIT_FUNC PyInit__sketch(void) { return PyModuleDef_Init(&definition); }
