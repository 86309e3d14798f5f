/* One pass over a tensor in host memory: the sum of its squares, and the sketch that short_sketch.py defines. */
#include "_elements.h"

enum { BUCKETS = 13, ROWS = 2003, PERIOD = BUCKETS * ROWS, STRETCH = 16 * BUCKETS };

FOR_EACH_CPU static void scan(const void *data, int code, Py_ssize_t count, Py_ssize_t start, const float *signs,
                              double *squares, double *buckets) {
    double x[SEGMENT];
    for (Py_ssize_t done = 0, length; done < count; done += length) {
        Py_ssize_t block = (start + done) / PERIOD, within = (start + done) % PERIOD;
        length = count - done < PERIOD - within ? count - done : PERIOD - within;
        double signed_columns[STRETCH] = {0}, squared_columns[STRETCH] = {0};
        for (Py_ssize_t first = 0; first < length; first += STRETCH) {
            int n = length - first < STRETCH ? (int)(length - first) : STRETCH;
            widen(data, code, done + first, n, x);
            for (int i = 0; i < n; i++) {
                signed_columns[i] += x[i] * signs[within + first + i];
                squared_columns[i] += x[i] * x[i];
            }
        }
        const float *outer = signs + PERIOD + block % ROWS * BUCKETS;
        for (int i = 0; i < STRETCH; i++) {
            int bucket = (within + i) % BUCKETS;
            buckets[bucket] += signed_columns[i] * outer[bucket];
            *squares += squared_columns[i];
        }
    }
}

/* It takes an address for the reason that _sketch.c gives. */
static PyObject *add_sums(PyObject *module, PyObject *args) {
    unsigned long long address;
    int code;
    Py_ssize_t count, start;
    Py_buffer signs, sums;
    if (!PyArg_ParseTuple(args, "KCnny*w*", &address, &code, &count, &start, &signs, &sums)) return NULL;
    int is_valid = address && element_size(code) && count > 0 && start >= 0 &&
                   signs.len == 2 * PERIOD * sizeof(float) && sums.len == (1 + BUCKETS) * sizeof(double);
    if (is_valid) {
        double *out = sums.buf;
        Py_BEGIN_ALLOW_THREADS
        scan((const void *)(uintptr_t)address, code, count, start, signs.buf, out, out + 1);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&signs);
    PyBuffer_Release(&sums);
    if (!is_valid) return PyErr_Format(PyExc_ValueError, "no elements, an unknown element code, or other tables");
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"add_sums", add_sums, METH_VARARGS, "Add the squares and the sketch of `count` contiguous elements to `sums`."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_short_sketch", .m_methods = methods};

PyMODINIT_FUNC PyInit__short_sketch(void) { return PyModuleDef_Init(&definition); }
