/* Reading elements of any dtype as doubles, in loops that the compiler turns into vector code. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#define FOR_EACH_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
#endif
#endif
#ifndef FOR_EACH_CPU
#define FOR_EACH_CPU
#endif
#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline)) /* or the clones would share one generic copy */
#else
#define INLINE static inline
#endif

#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { SEGMENT = 256 };
static const double MASK_CEILING = -9000.0;

INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float from_float16(uint32_t bits) {
    int32_t magnitude = bits & 0x7fff;
    float value = float_from_bits(((uint32_t)magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23));
    return copysignf(magnitude < 0x400 ? (float)magnitude * 0x1p-24f : value, float_from_bits(bits << 16));
}

INLINE float from_bfloat16(uint32_t bits) { return float_from_bits(bits << 16); }

static Py_ssize_t element_size(int code) {
    switch (code) {
    case 'b': case 'B': return 1;
    case 'h': case 'H': case 'e': case 'E': return 2;
    case 'i': case 'I': case 'f': return 4;
    case 'q': case 'Q': case 'd': return 8;
    default: return 0;
    }
}

/* Fills a whole segment: the zeros after a short one add nothing to any sum. */
INLINE void widen(const void *block, int code, Py_ssize_t start, int count, double *restrict out) {
#define WIDEN(type, convert)                                                         \
    for (int i = 0; i < count; i++) out[i] = convert(((const type *)block)[start + i]); \
    break
    switch (code) {
    case 'f': WIDEN(float, );
    case 'd': WIDEN(double, );
    case 'e': WIDEN(uint16_t, from_float16);
    case 'E': WIDEN(uint16_t, from_bfloat16);
    case 'b': WIDEN(int8_t, );
    case 'B': WIDEN(uint8_t, );
    case 'h': WIDEN(int16_t, );
    case 'H': WIDEN(uint16_t, );
    case 'i': WIDEN(int32_t, );
    case 'I': WIDEN(uint32_t, );
    case 'q': WIDEN(int64_t, (double));
    case 'Q': WIDEN(uint64_t, (double));
    }
    for (int i = count; i < SEGMENT; i++) out[i] = 0;
}
