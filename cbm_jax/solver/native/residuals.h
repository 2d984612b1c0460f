/* One block's logits, and what each loss makes of them. */

#pragma once

#include "blocks.h"

typedef struct {
    int32_t concept, class;
} Slot;

/* Both lists are in the order of `SlotOrder`, and have LANES + AHEAD spare slots at the end. */
typedef struct {
    int64_t slot_count, weight_count;
    int64_t rounded;      /* whether the upper halves of X will do */
    const Slot *slots;    /* the working set */
    const Slot *nonzeros; /* those of them that have a weight */
    const float *weights, *biases;
} Model;

INLINE void prefetch_concept(Block x, Slot slot, int rounded) {
    UNROLLED(line, ROWS / CACHE_LINE / 2) {
        const int64_t at = (int64_t)slot.concept * PAIRS + line * CACHE_LINE / LANES;
        __builtin_prefetch(x.upper + at);
        if (!rounded) __builtin_prefetch(x.lower + at);
    }
}

INLINE void add_terms(const Model *model, Block x, int rounded, vec *logits) {
    const float *weight = model->weights;
    for (const Slot *slot = model->nonzeros, *end = slot + model->weight_count; slot < end;) {
        const int64_t c = slot->class;
        vec sum[VECTORS];
        UNROLLED(v, VECTORS) sum[v] = logits[c * VECTORS + v];
        for (; slot < end && slot->class == c; slot++, weight++) {
            prefetch_concept(x, slot[AHEAD], rounded);
            UNROLLED(v, VECTORS) sum[v] += *weight * rows_of(x, slot->concept, v, rounded);
        }
        UNROLLED(v, VECTORS) logits[c * VECTORS + v] = sum[v];
    }
}

/* `rounded` is passed as a constant, here and elsewhere, so that each loop is compiled twice. */
static void block_logits(const Data *data, const Model *model, Block x, vec *logits) {
    for (int64_t c = 0; c < data->classes; c++)
        UNROLLED(v, VECTORS) logits[c * VECTORS + v] = splat(model->biases[c]);
    if (model->rounded) add_terms(model, x, 1, logits);
    else add_terms(model, x, 0, logits);
}

/* Turns logits into the loss's derivative in them, and returns the loss. As in losses.py, both
 * come from the mass of the wrong classes, since 1 - p rounds to zero on well-separated rows. */
static double softmax_residual(const Data *data, int64_t block, vec *z) {
    const int32_t *labels = data->labels + block * ROWS;
    const vec *weights = data->weights + block * VECTORS;
    vec top[VECTORS], own[VECTORS], wrong[VECTORS] = {{0}}, scale[VECTORS], loss = {0};
    float *entries = (float *)z;

    UNROLLED(v, VECTORS) top[v] = z[v];
    for (int64_t c = 1; c < data->classes; c++)
        UNROLLED(v, VECTORS) top[v] = larger(top[v], z[c * VECTORS + v]);
    for (int n = 0; n < ROWS; n++) {
        ((float *)own)[n] = entries[(int64_t)labels[n] * ROWS + n];
        entries[(int64_t)labels[n] * ROWS + n] = -INFINITY;
    }
    for (int64_t c = 0; c < data->classes; c++)
        for (int v = 0; v < VECTORS; v++)
            wrong[v] += z[c * VECTORS + v] = exp_of_negative(z[c * VECTORS + v] - top[v]);
    for (int v = 0; v < VECTORS; v++) {
        const vec margin = own[v] - top[v], excess = wrong[v] + (exp_of_negative(margin) - 1);
        loss += weights[v] * (log1p_of_positive(excess) - margin);
        scale[v] = weights[v] / (1 + excess);
    }
    for (int n = 0; n < ROWS; n++) entries[(int64_t)labels[n] * ROWS + n] = -((float *)wrong)[n];
    for (int64_t c = 0; c < data->classes; c++) UNROLLED(v, VECTORS) z[c * VECTORS + v] *= scale[v];
    return sum_lanes(loss);
}

static double sigmoid_residual(const Data *data, int64_t block, vec *z) {
    const vec *targets = data->targets + block * data->classes * VECTORS;
    const vec *weights = data->weights + block * data->classes * VECTORS;
    vec loss = {0};
    for (int64_t i = 0; i < data->classes * VECTORS; i++) {
        mask positive = z[i] > 0.0f;
        vec size = larger(z[i], -z[i]), odds = exp_of_negative(-size);
        vec against = choose(positive, 1 - targets[i], targets[i]); /* the less likely answer */
        vec slope = against - odds / (1 + odds);
        loss += weights[i] * (against * size + log1p_of_fraction(odds));
        z[i] = weights[i] * choose(positive, slope, -slope);
    }
    return sum_lanes(loss);
}

static double block_residual(const Data *data, const Model *model, int64_t block, Block x,
                             vec *residual) {
    block_logits(data, model, x, residual);
    return (data->labels ? softmax_residual : sigmoid_residual)(data, block, residual);
}
