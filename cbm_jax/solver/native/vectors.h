/* Arithmetic on the widest vectors of the build, in the vector types of GCC and Clang. */

#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

typedef float vec __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), may_alias));

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec unaligned(const float *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}
INLINE vec choose(mask where, vec yes, vec no) {
    return (vec)((where & (mask)yes) | (~where & (mask)no));
}
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }

INLINE float sum_lanes(vec v) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += v[lane];
    return sum;
}

/* Lanes i, i + 1, ... of a and b in turn. */
#define ZIP4(i) i, LANES + i, i + 1, LANES + i + 1
#define ZIP8(i) ZIP4(i), ZIP4(i + 2)
#define ZIP16(i) ZIP8(i), ZIP8(i + 4)
#define PASTE(a, b) a##b
#define ZIP_OF(lanes) PASTE(ZIP, lanes)
#if defined(__clang__)
#define ZIP(a, b, i) __builtin_shufflevector(a, b, ZIP_OF(LANES)(i))
#else
#define ZIP(a, b, i) __builtin_shuffle(a, b, (mask){ZIP_OF(LANES)(i)})
#endif

INLINE void transpose(vec a[LANES]) {
    vec b[LANES];
    UNROLLED(stage, __builtin_ctz(LANES)) {
        UNROLLED(i, LANES / 2) {
            b[2 * i] = ZIP(a[i], a[i + LANES / 2], 0);
            b[2 * i + 1] = ZIP(a[i], a[i + LANES / 2], LANES / 2);
        }
        UNROLLED(i, LANES) a[i] = b[i];
    }
}

/* Lane i of the result is the sum of the lanes of a[i]. */
INLINE vec sum_each(vec a[LANES]) {
    UNROLLED(stage, __builtin_ctz(LANES)) {
        const int half = LANES / 2 >> stage;
        UNROLLED(i, half) a[i] = ZIP(a[i], a[i + half], 0) +
                                 ZIP(a[i], a[i + half], LANES / 2);
    }
    return a[0];
}

/* exp(x) for x <= 0, as 2^n exp(r). It is zero below -60, which keeps slow subnormals away. */
INLINE vec exp_of_negative(vec x) {
    const float rounder = 12582912.0f; /* 1.5 x 2^23: adding it leaves n in the lowest bits */
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2, in two parts */
    vec series = splat(1.0f / 5040);
    series = series * r + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = (series * r + 1) * r + 1;
    vec power = (vec)((((mask)shifted + 127) & 0xff) << 23);
    return choose(x < -60.0f, splat(0), series * power);
}

/* log(1 + x) for x from 0 to 1, as 2 atanh(x / (2 + x)). */
INLINE vec log1p_of_fraction(vec x) {
    vec s = x / (2 + x), square = choose(s < 1e-10f, splat(0), s) * s, series = splat(0);
    UNROLLED(term, 8) series = series * square + 1.0f / (15 - 2 * term);
    return 2 * s * series;
}

/* log(1 + x) for x >= 0, from the exponent and the fraction of 1 + x. */
INLINE vec log1p_of_positive(vec x) {
    const mask bits = (mask)(1 + x), exponent = (bits >> 23) - 127;
    const vec fraction = choose(exponent > 0, (vec)(bits - (exponent << 23)) - 1, x);
    return __builtin_convertvector(exponent, vec) * 0.693147181f + log1p_of_fraction(fraction);
}
