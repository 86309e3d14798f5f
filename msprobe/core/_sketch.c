/* One pass over a tensor in host memory: its statistics and its sketch, which sketch.py defines. */
#include "_elements.h"

enum { BUCKETS = 31, PERIOD = BUCKETS * 1021, STRETCH = SEGMENT / BUCKETS * BUCKETS };

typedef struct {
    double max, min, sum, squares, buckets[BUCKETS];
    Py_ssize_t nan, positive_inf, negative_inf, masked;
} Profile;

static void count_left_out(const double *x, int count, double floor, Profile *found) {
    for (int i = 0; i < count; i++) {
        found->nan += x[i] != x[i];
        found->positive_inf += x[i] == INFINITY;
        found->negative_inf += x[i] == -INFINITY;
        found->masked += x[i] <= floor && x[i] > -INFINITY;
    }
}

FOR_EACH_CPU static void scan(const void *data, int code, Py_ssize_t count, const double *signs, Profile *found) {
    const double floor = strchr("eEfd", code) ? MASK_CEILING : -INFINITY;
    double x[SEGMENT], high = -INFINITY, low = INFINITY;
    for (Py_ssize_t block = 0; block * PERIOD < count; block++) {
        double columns[STRETCH] = {0};
        Py_ssize_t length = count - block * PERIOD < PERIOD ? count - block * PERIOD : PERIOD;
        for (Py_ssize_t start = 0; start < length; start += STRETCH) {
            int n = length - start < STRETCH ? (int)(length - start) : STRETCH;
            double sum = 0, squares = 0, left_out = 0;
            widen(data, code, block * PERIOD + start, n, x);
#pragma omp simd reduction(+ : sum, squares, left_out) reduction(max : high) reduction(min : low)
            for (int i = 0; i < n; i++) {
                double value = x[i], kept = value > floor ? value : 0;
                kept = kept < INFINITY ? kept : 0;
                columns[i] += kept * signs[start + i];
                left_out += kept == value ? 0.0 : 1.0;
                sum += value;
                squares += value * value;
                high = value > high ? value : high;
                low = value < low ? value : low;
            }
            found->sum += sum;
            found->squares += squares;
            if (left_out) count_left_out(x, n, floor, found);
        }
        const double *outer = signs + PERIOD + block * BUCKETS % PERIOD;
        for (int row = 0; row < STRETCH; row += BUCKETS)
            for (int i = 0; i < BUCKETS; i++) found->buckets[i] += columns[row + i] * outer[i];
    }
    found->max = found->nan ? NAN : high;
    found->min = found->nan ? NAN : low;
}

/* It takes an address because the buffer protocol would need Tensor.numpy(), after which PyTorch refuses to resize
 * the storage, as FSDP must. */
static PyObject *profile(PyObject *module, PyObject *args) {
    unsigned long long address;
    int code;
    Py_ssize_t count;
    Py_buffer signs;
    if (!PyArg_ParseTuple(args, "KCny*", &address, &code, &count, &signs)) return NULL;
    Profile found = {0};
    int is_valid = address && element_size(code) && count > 0 && signs.len == 2 * PERIOD * sizeof(double);
    if (is_valid) {
        Py_BEGIN_ALLOW_THREADS
        scan((const void *)(uintptr_t)address, code, count, signs.buf, &found);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&signs);
    if (!is_valid) return PyErr_Format(PyExc_ValueError, "no elements, an unknown element code, or other signs");
    PyObject *buckets = PyTuple_New(count < BUCKETS ? count : BUCKETS);
    for (Py_ssize_t i = 0; buckets && i < PyTuple_GET_SIZE(buckets); i++) {
        PyObject *bucket = PyFloat_FromDouble(found.buckets[i]);
        if (bucket) PyTuple_SET_ITEM(buckets, i, bucket);
        else Py_CLEAR(buckets);
    }
    return Py_BuildValue("(ddddnnnnN)", found.max, found.min, found.sum / (double)count, sqrt(found.squares), found.nan,
                         found.positive_inf, found.negative_inf, found.masked, buckets);
}

static PyMethodDef methods[] = {
    {"profile", profile, METH_VARARGS, "The fields of sketch.Profile, for `count` contiguous elements."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_sketch", .m_methods = methods};

PyMODINIT_FUNC PyInit__sketch(void) { return PyModuleDef_Init(&definition); }
