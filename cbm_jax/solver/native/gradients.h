/* The passes that use the whole residual: on the working set, and for every weight. */

#pragma once

#include "curvature.h"
#include "residuals.h"

#define TILE 6 /* concepts whose dense gradient is added up together */

INLINE void add_products(const Model *model, Block x, int rounded, const vec *residual, vec *sums) {
    for (const Slot *slot = model->slots, *end = slot + model->slot_count; slot < end;) {
        vec products[LANES];
        for (int i = 0; i < LANES; i++, slot++) {
            const vec *r = residual + slot->class * VECTORS;
            vec two[2] = {{0}};
            prefetch_concept(x, slot[AHEAD], rounded);
            UNROLLED(v, VECTORS) two[v % 2] += r[v] * rows_of(x, slot->concept, v, rounded);
            products[i] = two[0] + two[1];
        }
        *sums++ += sum_each(products);
    }
}

/* Adds one block's gradient to `gradient`: a vector for each bias, then a number for each slot. */
static void add_slots(const Data *data, const Model *model, Block x, const vec *residual,
                      vec *gradient) {
    for (int64_t c = 0; c < data->classes; c++) *gradient++ += sum_vectors(residual + c * VECTORS);
    if (model->rounded) add_products(model, x, 1, residual, gradient);
    else add_products(model, x, 0, residual, gradient);
}

/* Returns the loss, and adds its gradient on the working set to `gradient`. `residual` is room for
 * classes x ROWS floats. If there is room for `variances` and `masses`, they are filled too. */
double slot_gradient(int64_t first, int64_t stride, const Data *data, const Model *model,
                     bfloat *variances, float *masses, vec *residual, vec *gradient) {
    double loss = 0;
    for (int64_t block = first; block < data->blocks; block += stride) {
        if (!data->used[block]) continue;
        const Block x = block_of(data, block, first);
        loss += block_residual(data, model, block, x, residual);
        add_slots(data, model, x, residual, gradient);
        if (variances) keep_variances(data, block, residual, variances, masses);
    }
    return loss;
}

/* The product of TILE concepts with the residuals of `wide` vectors of classes, in registers. */
INLINE void add_tile(const float *x, const vec *by_row, int wide, vec *gradient, int64_t pitch) {
    vec sum[TILE][2] = {{{0}}};
    UNROLLED(k, TILE) UNROLLED(v, wide) __builtin_prefetch(gradient + k * pitch + v, 1);
    for (int n = 0; n < ROWS; n++)
        UNROLLED(k, TILE) UNROLLED(v, wide) sum[k][v] += x[k * ROWS + n] * by_row[2 * n + v];
    UNROLLED(k, TILE) UNROLLED(v, wide) gradient[k * pitch + v] += sum[k][v];
}

/* Returns the loss, and adds its gradient in every weight to `gradient` (concepts x classes, the
 * classes filled up to whole vectors) and in the biases to `bias_gradient` (a vector for each).
 * `by_row` is zeroed room for ROWS x classes floats, the classes filled up to pairs of vectors. */
double dense_gradient(int64_t first, int64_t stride, const Data *data, const Model *model,
                      vec *residual, vec *by_row, vec *gradient, vec *bias_gradient) {
    const int64_t pitch = (data->classes + LANES - 1) / LANES, pair = 2 * LANES;
    double loss = 0;
    for (int64_t block = first; block < data->blocks; block += stride) {
        if (!data->used[block]) continue;
        const Block x = block_of(data, block, first);
        const float *next = address_of(data, block + stride);
        loss += block_residual(data, model, block, x, residual);
        for (int64_t c = 0; c < data->classes; c++) {
            float *column = (float *)by_row + c / pair * ROWS * pair + c % pair;
            for (int n = 0; n < ROWS; n++) column[n * pair] = ((float *)residual)[c * ROWS + n];
            bias_gradient[c] += sum_vectors(residual + c * VECTORS);
        }
        for (int64_t k = 0; k < data->concepts; k += TILE) {
            vec *sums = gradient + k * pitch, tile[TILE * VECTORS];
            UNROLLED(i, TILE) UNROLLED(v, VECTORS) tile[i * VECTORS + v] = rows_of(x, k + i, v, 0);
            for (int i = 0; i < TILE * ROWS; i += CACHE_LINE)
                __builtin_prefetch(next + k * ROWS + i, 0, 2);
            int64_t v = 0;
            for (; v + 2 <= pitch; v += 2)
                add_tile((float *)tile, by_row + v * ROWS, 2, sums + v, pitch);
            if (v < pitch) add_tile((float *)tile, by_row + v * ROWS, 1, sums + v, pitch);
        }
    }
    return loss;
}
