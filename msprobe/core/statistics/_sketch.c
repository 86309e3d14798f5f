/* One pass over a tensor in host memory: its statistics, its sample, and the sums that sketch.py defines. */
#include "_elements.h"

enum { BUCKETS = 31, ROWS = 1021, PERIOD = BUCKETS * ROWS, STRETCH = SEGMENT / BUCKETS * BUCKETS, LANES = 8 };
enum { WEIGHTED_SUMS = 2, WEIGHTS = PERIOD + ROWS, SAMPLE = 64 };
enum { PLACES, VALUES, HALF_LOWEST, LOW_SKETCHES };

typedef struct {
    double max, min, sum, squares;
    int64_t nan, positive_inf, negative_inf, masked, lowest;
    double buckets[BUCKETS], weighted[WEIGHTED_SUMS];
} Scan;

/* Moves the elements that the sketch leaves out from `x` into the counts and the columns of the low sketches. */
INLINE void leave_out(double *restrict x, int count, const float *restrict signs, Scan *restrict found,
                      double low[restrict LOW_SKETCHES][STRETCH]) {
    for (int i = 0; i < count; i++) {
        double value = x[i];
        int64_t is_low = value <= MASK_CEILING, is_masked = is_low & (value > -INFINITY);
        int64_t is_half = (value >= -65568.0) & (value <= -65248.0);
        int64_t is_lowest = is_half | ((value >= -3.41e38) & (value <= -3.38e38)) | (is_masked & (value <= -1.79e308));
        found->nan += value != value;
        found->positive_inf += value == INFINITY;
        found->negative_inf += value == -INFINITY;
        found->masked += is_masked;
        found->lowest += is_lowest;
        low[PLACES][i] += (is_low ? 1.0 : 0.0) * signs[i];
        low[VALUES][i] += (is_masked & !is_lowest ? value : 0) * signs[i];
        low[HALF_LOWEST][i] += (is_half ? value : 0) * signs[i];
        x[i] = (value > MASK_CEILING) & (value < INFINITY) ? value : 0;
    }
}

INLINE void fold(const double *restrict columns, const float *restrict outer, double *restrict buckets) {
    for (int row = 0; row < STRETCH; row += BUCKETS)
        for (int i = 0; i < BUCKETS; i++) buckets[i] += columns[row + i] * outer[i];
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
INLINE int add_stretch(const double *restrict x, int count, double floor, Scan *found) {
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

FOR_EACH_CPU static void scan(const void *data, int code, Py_ssize_t count, const float *signs, const float *weights,
                              Scan *found, double low[LOW_SKETCHES][BUCKETS]) {
    const double floor = strchr("eEfd", code) ? MASK_CEILING : -INFINITY;
    double x[SEGMENT], low_columns[LOW_SKETCHES][STRETCH], weighted[WEIGHTED_SUMS][BUCKETS] = {0};
    for (Py_ssize_t block = 0; block * PERIOD < count; block++) {
        double columns[STRETCH] = {0}, weighted_columns[WEIGHTED_SUMS][STRETCH] = {0};
        int has_left_out = 0;
        Py_ssize_t length = count - block * PERIOD < PERIOD ? count - block * PERIOD : PERIOD;
        for (Py_ssize_t start = 0; start < length; start += STRETCH) {
            int n = length - start < STRETCH ? (int)(length - start) : STRETCH;
            widen(data, code, block * PERIOD + start, n, x);
            if (add_stretch(x, n, floor, found)) {
                if (!has_left_out++) memset(low_columns, 0, sizeof low_columns);
                leave_out(x, n, signs + start, found, low_columns);
            }
            const float *weight = weights + start + block % ROWS;
            for (int i = 0; i < n; i++) {
                columns[i] += x[i] * signs[start + i];
                for (int k = 0; k < WEIGHTED_SUMS; k++) weighted_columns[k][i] += x[i] * weight[k * WEIGHTS + i];
            }
        }
        const float *outer = signs + PERIOD + block * BUCKETS % PERIOD;
        fold(columns, outer, found->buckets);
        for (int k = 0; k < WEIGHTED_SUMS; k++) fold(weighted_columns[k], outer, weighted[k]);
        for (int k = 0; has_left_out && k < LOW_SKETCHES; k++) fold(low_columns[k], outer, low[k]);
    }
    for (int k = 0; k < WEIGHTED_SUMS; k++)
        for (int i = 0; i < BUCKETS; i++) found->weighted[k] += weighted[k][i];
    if (found->nan) found->max = found->min = NAN;
}

/* It takes an address because the buffer protocol would need Tensor.numpy(), after which PyTorch refuses to resize
 * the storage, as FSDP must. */
static PyObject *profile(PyObject *module, PyObject *args) {
    unsigned long long address;
    int code;
    Py_ssize_t count;
    Py_buffer signs, weights, places;
    if (!PyArg_ParseTuple(args, "KCny*y*y*", &address, &code, &count, &signs, &weights, &places)) return NULL;
    const char *data = (const char *)(uintptr_t)address;
    const int64_t *place = places.buf;
    Py_ssize_t size = element_size(code), sampled = places.len / (Py_ssize_t)sizeof *place;
    int is_valid = address && size && count > 0 && sampled <= SAMPLE && signs.len == 2 * PERIOD * sizeof(float) &&
                   weights.len == WEIGHTED_SUMS * WEIGHTS * sizeof(float);
    for (Py_ssize_t i = 0; is_valid && i < sampled; i++) is_valid = place[i] >= 0 && place[i] < count;

    Scan found = {.max = -INFINITY, .min = INFINITY};
    double low[LOW_SKETCHES][BUCKETS] = {0};
    char result[sizeof found + sizeof low + SAMPLE * sizeof(double)], *end = result;
    if (is_valid) {
        Py_BEGIN_ALLOW_THREADS
        scan(data, code, count, signs.buf, weights.buf, &found, low);
        Py_END_ALLOW_THREADS
        end = (char *)memcpy(end, &found, sizeof found) + sizeof found;
        if (found.masked || found.negative_inf) end = (char *)memcpy(end, low, sizeof low) + sizeof low;
        for (Py_ssize_t i = 0; i < sampled; i++, end += size) memcpy(end, data + place[i] * size, size);
    }
    PyBuffer_Release(&signs);
    PyBuffer_Release(&weights);
    PyBuffer_Release(&places);
    if (!is_valid) return PyErr_Format(PyExc_ValueError, "no elements, an unknown element code, or other tables");
    return PyBytes_FromStringAndSize(result, end - result);
}

static PyMethodDef methods[] = {
    {"profile", profile, METH_VARARGS,
     "For `count` contiguous elements, the bytes of a Scan, of the low sketches if any, and of the sample."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_sketch", .m_methods = methods};

PyMODINIT_FUNC PyInit__sketch(void) { return PyModuleDef_Init(&definition); }
