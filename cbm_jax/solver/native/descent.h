/* The block solver of a step, as `coordinate_descent` in step.py. */

#pragma once

#include "vectors.h"

#define MOST_SWEEPS 200

/* What is left of `slope` once the L1 term and the lower bound have taken their part. */
INLINE float pull(float slope, float l1, float lower) {
    float left = slope > l1 ? slope - l1 : slope < -l1 ? slope + l1 : 0;
    return left > lower ? left : lower;
}

/* Cyclic coordinate descent on each class's quadratic elastic net, in place, until no violation is
 * above `accuracy`. `blocks` is classes x slots x slots, and the rest classes x slots. */
void coordinate_descent(int64_t classes, int64_t slots, const float *blocks, const float *l1,
                        const float *l2, const uint8_t *allowed, float lower, float damping,
                        float accuracy, float *restrict weight, float *restrict gradient) {
    for (int64_t c = 0; c < classes; c++) {
        int64_t width = slots;
        while (width && !allowed[width - 1]) width--;
        float violation = INFINITY;
        for (int sweep = 0; sweep < MOST_SWEEPS && violation > accuracy; sweep++) {
            for (int64_t j = 0; j < width; j++) {
                const float *column = blocks + (c * slots + j) * slots;
                float diagonal = damping * column[j];
                if (!allowed[j] || !(diagonal > 0)) continue;
                float next = pull(diagonal * weight[j] - gradient[j], l1[j], lower) /
                             (diagonal + l2[j]);
                float change = damping * (next - weight[j]);
                weight[j] = next;
                if (change != 0)
                    for (int64_t i = 0; i < width; i++) gradient[i] += change * column[i];
            }
            violation = 0;
            for (int64_t j = 0; j < width; j++) {
                float slope = gradient[j] + l2[j] * weight[j] + copysignf(l1[j], weight[j]);
                float size = fabsf(weight[j] != 0 ? slope : pull(-gradient[j], l1[j], lower));
                if (allowed[j] && size > violation) violation = size;
            }
        }
        l1 += slots, l2 += slots, allowed += slots, weight += slots, gradient += slots;
    }
}
