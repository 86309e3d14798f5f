/* The row sums that row_sums.py defines, of a matrix of floats in host memory. */
#include "_elements.h"

enum { LANES = 16, NUMBERS_PER_ROW = 4 }; /* the lanes are even in number, so each keeps one sign */

INLINE double element(const void *data, int code, Py_ssize_t index) {
    switch (code) {
    case 'f': return ((const float *)data)[index];
    case 'e': return from_float16(((const uint16_t *)data)[index]);
    case 'E': return from_bfloat16(((const uint16_t *)data)[index]);
    default: return ((const double *)data)[index];
    }
}

INLINE void sum_rows_of(const void *data, int code, Py_ssize_t rows, Py_ssize_t columns, void *out) {
    const Py_ssize_t whole = columns / LANES * LANES;
    const double middle = (columns - 1) / 2.0;
    for (Py_ssize_t row = 0; row < rows; row++) {
        double sums[LANES] = {0}, moments[LANES] = {0}, squares[LANES] = {0};
        const Py_ssize_t start = row * columns;
        for (Py_ssize_t i = 0; i < whole; i += LANES) {
            const double first = i - middle;
#pragma omp simd
            for (int lane = 0; lane < LANES; lane++) {
                double x = element(data, code, start + i + lane);
                sums[lane] += x;
                moments[lane] += (first + lane) * x;
                squares[lane] += x * x;
            }
        }
        double by_sign[2] = {0}, moment = 0, all_squares = 0;
        for (int lane = 0; lane < LANES; lane++) {
            by_sign[lane % 2] += sums[lane];
            moment += moments[lane];
            all_squares += squares[lane];
        }
        for (Py_ssize_t i = whole; i < columns; i++) {
            double x = element(data, code, start + i);
            by_sign[i % 2] += x;
            moment += (i - middle) * x;
            all_squares += x * x;
        }
        const double found[] = {by_sign[0] + by_sign[1], by_sign[0] - by_sign[1], moment / columns, sqrt(all_squares)};
        for (int k = 0; k < NUMBERS_PER_ROW; k++) {
            if (code == 'd') ((double *)out)[row * NUMBERS_PER_ROW + k] = found[k];
            else ((float *)out)[row * NUMBERS_PER_ROW + k] = (float)found[k];
        }
    }
}

/* Each call has a constant code, so the compiler makes one loop for each dtype. */
FOR_EACH_CPU static void sum_rows(const void *data, int code, Py_ssize_t rows, Py_ssize_t columns, void *out) {
    switch (code) {
    case 'f': sum_rows_of(data, 'f', rows, columns, out); break;
    case 'e': sum_rows_of(data, 'e', rows, columns, out); break;
    case 'E': sum_rows_of(data, 'E', rows, columns, out); break;
    default: sum_rows_of(data, 'd', rows, columns, out);
    }
}

/* It takes an address for the reason that _sketch.c gives. */
static PyObject *row_sums(PyObject *module, PyObject *args) {
    unsigned long long address;
    int code;
    Py_ssize_t rows, columns;
    if (!PyArg_ParseTuple(args, "KCnn", &address, &code, &rows, &columns)) return NULL;
    const Py_ssize_t row_bytes = NUMBERS_PER_ROW * (code == 'd' ? sizeof(double) : sizeof(float));
    const int is_float = element_size(code) && strchr("eEfd", code);
    if (!address || !is_float || rows <= 0 || columns <= 0 || rows > PY_SSIZE_T_MAX / row_bytes / columns)
        return PyErr_Format(PyExc_ValueError, "no elements, too many, or the code of no float");
    void *out = PyMem_Malloc(rows * row_bytes);
    if (!out) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    sum_rows((const void *)(uintptr_t)address, code, rows, columns, out);
    Py_END_ALLOW_THREADS
    PyObject *result = PyBytes_FromStringAndSize(out, rows * row_bytes);
    PyMem_Free(out);
    return result;
}

static PyMethodDef methods[] = {
    {"row_sums", row_sums, METH_VARARGS,
     "For a contiguous matrix, the bytes of four floats for each row. They are doubles for a matrix of doubles."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_row_sums", .m_methods = methods};

PyMODINIT_FUNC PyInit__row_sums(void) { return PyModuleDef_Init(&definition); }
