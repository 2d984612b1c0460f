/* Each class's block of the Hessian, from rows that are sampled by their variance. */

#pragma once

#include "blocks.h"

/* The working set by class, for the curvature. */
typedef struct {
    int64_t capacity;
    const int32_t *widths;  /* for each class, how many of its slots are in use */
    const int32_t *members; /* classes x capacity: the concept in each slot */
} Members;

/* A float's upper half, rounded: digits enough to sample rows by, in half the memory. */
typedef uint16_t bfloat;
typedef union {
    float value;
    uint32_t bits;
} Float;

INLINE float widened(bfloat half) { return (Float){.bits = (uint32_t)half << 16}.value; }

/* Writes each row's weight times p(1 - p) to `variances` (blocks x classes x ROWS), and their sum
 * over each block to `masses` (blocks x classes). `z` is the block's residual, and is spoilt. */
static void keep_variances(const Data *data, int64_t block, vec *z, bfloat *restrict variances,
                           float *masses) {
    for (int64_t c = 0; c < data->classes; c++, z += VECTORS) {
        int64_t at = (data->labels ? block : block * data->classes + c) * VECTORS;
        for (int v = 0; v < VECTORS; v++) {
            vec weight = data->weights[at + v], error = z[v] / weight;
            vec target = data->labels ? choose(error < 0.0f, splat(1), splat(0))
                                      : data->targets[at + v];
            vec variance = weight * (target + error) * ((1 - target) - error);
            z[v] = choose(variance > 0.0f, variance, splat(0));
        }
        masses[block * data->classes + c] = sum_lanes(sum_vectors(z));
        bfloat *kept = variances + (block * data->classes + c) * ROWS;
        for (int n = 0; n < ROWS; n++)
            kept[n] = ((Float){((const float *)z)[n]}.bits + 0x8000) >> 16;
    }
}

/* Copies some concepts of one row, to at least the digits of bfloat16. */
INLINE void gather_row(const Data *data, int64_t row, const int32_t *concepts, int count,
                       float *to) {
    const Rows *rows = data->streamed;
    if (rows) {
        for (int j = 0; j < count && row < rows->count; j++)
            to[j] = rows->values[row * rows->width + concepts[j]] - rows->mean[concepts[j]];
        return;
    }
    const int v = row % ROWS / LANES;
    const words *from = block_at(data, row / ROWS).upper + v / 2;
    for (int j = 0; j < count; j++) {
        const uint32_t pair = from[(int64_t)concepts[j] * PAIRS][row % LANES];
        to[j] = widened(v % 2 ? pair : pair >> 16);
    }
}

/* Fills `sample` (count x pitch) with class c's working set at the rows where its cumulative
 * variance passes `count` evenly spaced marks. Returns how many rows that gave. */
static int64_t sample_rows(const Data *data, const Members *chosen, const bfloat *variances,
                           const float *masses, int64_t c, double spacing, int64_t count,
                           int64_t pitch, float *sample) {
    const int32_t *members = chosen->members + c * chosen->capacity;
    double before = 0;
    int64_t taken = 0;
    for (int64_t block = 0; block < data->blocks; block++) {
        const bfloat *variance = variances + (block * data->classes + c) * ROWS;
        double after = before + masses[block * data->classes + c];
        for (int n = 0; taken < count && (taken + 0.5) * spacing < after; taken++) {
            while (n < ROWS - 1 && before + widened(variance[n]) <= (taken + 0.5) * spacing)
                before += widened(variance[n++]);
            gather_row(data, block * ROWS + n, members, chosen->widths[c], sample + taken * pitch);
        }
        before = after;
    }
    return taken;
}

/* For each class, estimates the sums of h x and of h x x' over the rows, where h is the variance.
 * `mass` holds the sums of h. They are added to `sums` (classes x pitch) and to the lower
 * triangle of `products` (classes x pitch x pitch). `pitch` is the capacity filled
 * up to a multiple of 8 and of LANES, and `sample` is room for count x pitch floats. */
void sampled_moments(int64_t first, int64_t stride, const Data *data, const Members *chosen,
                     const bfloat *variances, const float *masses, const double *mass,
                     int64_t count, int64_t pitch, float *sums, float *products, float *sample) {
    for (int64_t c = first; c < data->classes; c += stride) {
        float share = mass[c] / count, *sum = sums + c * pitch;
        memset(sample, 0, count * pitch * sizeof(float));
        int64_t taken =
            sample_rows(data, chosen, variances, masses, c, mass[c] / count, count, pitch, sample);
        for (int k = 0; k < chosen->widths[c]; k += LANES) {
            vec total = {0};
            for (int64_t n = 0; n < taken; n++) total += *(vec *)(sample + n * pitch + k);
            *(vec *)(sum + k) += share * total;
            for (int j = k / 8 * 8; j < chosen->widths[c]; j += 8) {
                vec rows[8] = {{0}};
                for (const float *row = sample; row < sample + taken * pitch; row += pitch)
                    UNROLLED(i, 8) rows[i] += row[j + i] * *(const vec *)(row + k);
                UNROLLED(i, 8)
                *(vec *)(products + (c * pitch + j + i) * pitch + k) += share * rows[i];
            }
        }
    }
}
