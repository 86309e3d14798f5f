/* One pass over a block of two tensors. numpy_kernel.py is the reference, and sums.py explains each result. */
#include "_elements.h"

enum { MAX_SEGMENTS = 1024, LANES = 8 };

typedef struct {
    double zero_guard, mask_tolerance;
    int infinity_is_mask, drop_masks;
} Options;

/* Each lane adds up every eighth element. Lanes are independent, so the compiler can make one vector of them
 * without reordering a sum, which -ffast-math would do at the price of NaN and the infinities. */
typedef struct {
    double target_peak[LANES], target_squares[LANES], product[LANES], gap_sum[LANES], max_relative[LANES];
    double within_thousandth[LANES], within_five_thousandths[LANES], differing[LANES];
} Lanes;

typedef struct {
    double bench_peak, bench_squares, max_abs, gap_squares;
} Segment;

typedef struct {
    Py_ssize_t dropped, masks, target_nonfinite, bench_nonfinite, nonfinite_mismatches;
} SpecialCounts;

/* Truth as 0.0 or 1.0: compilers vectorise arithmetic on these, but not a mix of doubles and int flags. */
#define IS(condition) ((condition) ? 1.0 : 0.0)

INLINE double is_lowest(double x, double bottom) {
    return IS(fabs(x + 65408.0) <= 160.0) + IS(fabs(x + 3.395e38) <= 1.5e36) + (x <= -1.79e308 ? IS(x >= bottom) : 0);
}

/* Counts non-finite elements and mask constants, and turns those that are to be left out into zeros. */
INLINE void drop_special(double *restrict target, double *restrict bench, Options options, SpecialCounts *found) {
    double dropped = 0, masks = 0, target_nonfinite = 0, bench_nonfinite = 0, mismatches = 0;
    double bottom = options.infinity_is_mask ? -INFINITY : -DBL_MAX;
    double can_mask = IS(options.mask_tolerance > 0), drop_masks = IS(options.drop_masks);
#pragma omp simd reduction(+ : dropped, masks, target_nonfinite, bench_nonfinite, mismatches)
    for (int i = 0; i < SEGMENT; i++) {
        double t = target[i], b = bench[i];
        double t_odd = 1 - IS(fabs(t) <= DBL_MAX), b_odd = 1 - IS(fabs(b) <= DBL_MAX), odd = MAX(t_odd, b_odd);
        double close = b <= MASK_CEILING ? IS(fabs(t - b) + b * options.mask_tolerance <= 0) : 0;
        double lowest = is_lowest(t, bottom) * is_lowest(b, bottom);
        double mask = can_mask * MAX(close, lowest), dropped_mask = mask * drop_masks, drop = MAX(odd, dropped_mask);
        double both_nan = t != t ? IS(b != b) : 0;
        masks += mask;
        dropped += drop;
        target_nonfinite += t_odd * (1 - dropped_mask);
        bench_nonfinite += b_odd * (1 - dropped_mask);
        mismatches += odd * (1 - dropped_mask) * (IS(t != b) - both_nan);
        target[i] = drop > 0 ? 0 : t;
        bench[i] = drop > 0 ? 0 : b;
    }
    found->dropped += (Py_ssize_t)dropped;
    found->masks += (Py_ssize_t)masks;
    found->target_nonfinite += (Py_ssize_t)target_nonfinite;
    found->bench_nonfinite += (Py_ssize_t)bench_nonfinite;
    found->nonfinite_mismatches += (Py_ssize_t)mismatches;
}

INLINE double lane_sum(const double *x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }

INLINE double lane_max(const double *x) {
    double a = MAX(x[0], x[4]), b = MAX(x[1], x[5]), c = MAX(x[2], x[6]), d = MAX(x[3], x[7]);
    a = MAX(a, c), b = MAX(b, d);
    return MAX(a, b);
}

INLINE Segment add_segment(const double *restrict target, const double *restrict bench, double zero_guard,
                           Lanes *restrict total) {
    double bench_peak[LANES] = {0}, bench_squares[LANES] = {0}, max_abs[LANES] = {0}, gap_squares[LANES] = {0};
    for (int i = 0; i < SEGMENT; i += LANES) {
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++) {
            double t = target[i + lane], b = bench[i + lane], gap = t - b;
            double relative = fabs(gap) / (b == 0 ? zero_guard : fabs(b));
            bench_peak[lane] = MAX(bench_peak[lane], fabs(b));
            bench_squares[lane] += b * b;
            max_abs[lane] = MAX(max_abs[lane], fabs(gap));
            gap_squares[lane] += gap * gap;
            total->target_peak[lane] = MAX(total->target_peak[lane], fabs(t));
            total->target_squares[lane] += t * t;
            total->product[lane] += t * b;
            total->gap_sum[lane] += gap;
            total->max_relative[lane] = MAX(total->max_relative[lane], relative);
            total->within_thousandth[lane] += IS(relative < 0.001);
            total->within_five_thousandths[lane] += IS(relative < 0.005);
            total->differing[lane] += IS(gap != 0);
        }
    }
    return (Segment){lane_max(bench_peak), lane_sum(bench_squares), lane_max(max_abs), lane_sum(gap_squares)};
}

FOR_EACH_CPU
static void add_block(const void *target, int target_code, const void *bench, int bench_code, Py_ssize_t count,
                      Options options, Lanes *result, Segment *segments, SpecialCounts *found) {
    double t[SEGMENT], b[SEGMENT];
    Lanes total = {0};
    int special = 0; /* special values come in runs, so after one the next segment is cleaned at once */
    for (Py_ssize_t start = 0; start < count; start += SEGMENT, segments++) {
        int length = count - start < SEGMENT ? (int)(count - start) : SEGMENT;
        widen(target, target_code, start, length, t);
        widen(bench, bench_code, start, length, b);
        if (!special) {
            Lanes attempt = total;
            *segments = add_segment(t, b, options.zero_guard, &attempt);
            special = !(segments->gap_squares < INFINITY && segments->bench_peak < -MASK_CEILING);
            if (!special) total = attempt;
        }
        if (special) {
            Py_ssize_t before = found->dropped + found->masks;
            drop_special(t, b, options, found);
            *segments = add_segment(t, b, options.zero_guard, &total);
            special = found->dropped + found->masks > before;
        }
    }
    *result = total;
}

/* Outside these bounds the squares of float64 values overflow or lose bits. */
static int can_square(double peak) { return peak == 0 || (peak > 1e-120 && peak < 1e120); }

/* From 2**53 on, float64 merges neighbouring integers. */
static int lost_bits(int code, double peak) { return (code == 'q' || code == 'Q') && peak >= 0x1p53; }

static double per(double sum, double scale) { return scale > 0 ? sum / scale : 0; }

static PyObject *sum_block(const void *target, int target_code, const void *bench, int bench_code, Py_ssize_t count,
                           Options options) {
    Lanes lanes;
    Segment segments[MAX_SEGMENTS], all = {0};
    SpecialCounts found = {0};
    add_block(target, target_code, bench, bench_code, count, options, &lanes, segments, &found);

    Py_ssize_t segment_count = (count + SEGMENT - 1) / SEGMENT, live_segments = 0, kept = count - found.dropped;
    for (Py_ssize_t s = 0; s < segment_count; s++) {
        if (!can_square(segments[s].bench_peak) || !can_square(segments[s].max_abs)) Py_RETURN_NONE;
        all.bench_peak = MAX(all.bench_peak, segments[s].bench_peak);
        all.max_abs = MAX(all.max_abs, segments[s].max_abs);
        all.bench_squares += segments[s].bench_squares;
        all.gap_squares += segments[s].gap_squares;
    }
    double target_peak = lane_max(lanes.target_peak);
    if (!can_square(target_peak) || lost_bits(target_code, target_peak) || lost_bits(bench_code, all.bench_peak))
        Py_RETURN_NONE;

    double bench_rms = sqrt(per(all.bench_squares, (double)kept)), segment_errors = 0, spike = 0, spike_abs = 0;
    for (Py_ssize_t s = 0; s < segment_count; s++) {
        Segment one = segments[s];
        live_segments += one.bench_peak > 0 || one.max_abs > 0;
        if (one.max_abs == 0) continue;
        segment_errors += one.gap_squares < one.bench_squares ? sqrt(one.gap_squares / one.bench_squares) : 1;
        double height = one.max_abs / MAX(one.bench_peak, bench_rms);
        if (height > spike) spike = height, spike_abs = one.max_abs;
    }
    double zeros_added = (double)(segment_count * SEGMENT - kept);
    return Py_BuildValue(
        "(ndddddddddnnndnddnnnn)", kept, target_peak, all.bench_peak, all.max_abs,
        per(lane_sum(lanes.target_squares), target_peak * target_peak),
        per(all.bench_squares, all.bench_peak * all.bench_peak), per(all.gap_squares, all.max_abs * all.max_abs),
        per(lane_sum(lanes.product), target_peak * all.bench_peak), per(lane_sum(lanes.gap_sum), all.max_abs),
        lane_max(lanes.max_relative), (Py_ssize_t)(lane_sum(lanes.within_thousandth) - zeros_added),
        (Py_ssize_t)(lane_sum(lanes.within_five_thousandths) - zeros_added), (Py_ssize_t)lane_sum(lanes.differing),
        segment_errors, live_segments, spike, spike_abs, found.masks, found.target_nonfinite, found.bench_nonfinite,
        found.nonfinite_mismatches);
}

static PyObject *block_sums(PyObject *module, PyObject *args) {
    Py_buffer target, bench;
    int target_code, bench_code;
    Options options;
    if (!PyArg_ParseTuple(args, "y*Cy*Cddpp", &target, &target_code, &bench, &bench_code, &options.zero_guard,
                          &options.mask_tolerance, &options.infinity_is_mask, &options.drop_masks))
        return NULL;
    Py_ssize_t target_size = element_size(target_code), bench_size = element_size(bench_code);
    PyObject *result = NULL;
    if (!target_size || !bench_size || (uintptr_t)target.buf % target_size || (uintptr_t)bench.buf % bench_size)
        PyErr_SetString(PyExc_ValueError, "unknown element code, or a block that is not aligned for it");
    else if (target.len / target_size != bench.len / bench_size || target.len / target_size > SEGMENT * MAX_SEGMENTS)
        PyErr_SetString(PyExc_ValueError, "the blocks differ in length, or are too long");
    else
        result = sum_block(target.buf, target_code, bench.buf, bench_code, target.len / target_size, options);
    PyBuffer_Release(&target);
    PyBuffer_Release(&bench);
    return result;
}

static PyMethodDef methods[] = {
    {"block_sums", block_sums, METH_VARARGS, "The fields of Sums, or None for values that float64 cannot sum exactly."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
