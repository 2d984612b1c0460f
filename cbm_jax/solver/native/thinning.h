/* The passes with a sparse residual, which is a list of entries for each class (see thinning.py).
 *
 * Its product needs X row-major, so a panel of X is transposed at a time.
 */

#pragma once

#include "gradients.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "thin() reads bytes as a little-endian word"
#endif

typedef struct {
    int32_t row; /* in its group */
    float value;
} Entry;

/* One thread's room for the product of a thinned residual with a group of rows. */
typedef struct {
    int64_t rows;    /* in a group: some blocks */
    int64_t pitch;   /* more than that */
    Entry *entries;  /* classes x pitch */
    int32_t *counts; /* of each class's entries: zeros between groups */
    vec *panel;      /* rows x ROWS concepts */
    vec *product;    /* panels x classes x ROWS concepts, which is added to */
} Sparse;

/* Fills `panel` with `count` rows from `top`, row-major, in the ROWS concepts from `left`. */
INLINE void fill_panel(const Data *data, int64_t top, int64_t count, int64_t left, int rounded,
                       vec *panel) {
    const Rows *rows = data->streamed;
    if (rows) {
        const int64_t width = smaller(rows->width - left, ROWS);
        const float *mean = rows->mean + left;
        for (int64_t n = 0; n < smaller(rows->count - top, count); n++) {
            const float *from = rows->values + (top + n) * rows->width + left;
            UNROLLED(line, ROWS / CACHE_LINE)
            __builtin_prefetch(from + AHEAD * rows->width + line * CACHE_LINE);
            for (int64_t k = 0; k < width; k++) ((float *)panel)[n * ROWS + k] = from[k] - mean[k];
        }
        return;
    }
    const int64_t last = data->concepts - 1;
    for (int64_t row = 0; row < smaller(data->blocks * ROWS - top, count); row += ROWS) {
        const Block x = block_at(data, (top + row) / ROWS);
        for (int64_t k = left; k < left + ROWS && k <= last; k += LANES) UNROLLED(v, VECTORS) {
            const int64_t next = (k + LANES) * PAIRS + v / 2 * LANES;
            if (v % 2 == 0) UNROLLED(i, LANES) __builtin_prefetch(x.upper + next + i);
            else if (!rounded) UNROLLED(i, LANES) __builtin_prefetch(x.lower + next + i);
            vec square[LANES], *to = panel + (row + v * LANES) * VECTORS + (k - left) / LANES;
            UNROLLED(i, LANES) square[i] = rows_of(x, smaller(k + i, last), v, rounded);
            transpose(square);
            UNROLLED(n, LANES) to[n * VECTORS] = square[n];
        }
    }
}

/* Adds the product of the lists with the group of rows from `top`, and empties the lists. */
static void multiply_group(const Data *data, int64_t top, int rounded, const Sparse *sparse) {
    Entry *end = sparse->entries;
    for (int64_t c = 0; c < data->classes; end += sparse->counts[c++])
        memmove(end, sparse->entries + c * sparse->pitch, sparse->counts[c] * sizeof(Entry));
    vec *panel = sparse->panel, *product = sparse->product;
    for (int64_t left = 0; left < data->concepts; left += ROWS) {
        if (rounded) fill_panel(data, top, sparse->rows, left, 1, panel);
        else fill_panel(data, top, sparse->rows, left, 0, panel);
        const Entry *entry = sparse->entries;
        for (int64_t c = 0; c < data->classes; c++, product += VECTORS) {
            vec sum[VECTORS] = {{0}};
            UNROLLED(v, VECTORS) __builtin_prefetch(product + 2 * VECTORS + v, 1);
            for (const Entry *last = entry + sparse->counts[c]; entry < last; entry++)
                UNROLLED(v, VECTORS) sum[v] += entry->value * panel[entry->row * VECTORS + v];
            UNROLLED(v, VECTORS) product[v] += sum[v];
        }
    }
    memset(sparse->counts, 0, data->classes * sizeof(int32_t));
}

/* As good as random over `index`. */
INLINE words scrambled(words index) {
    index *= 0x9e3779b1u;
    index = (index ^ index >> 15) * 0x85ebca6bu;
    return index ^ index >> 13;
}

/* Lists the entries of one block's residual that are larger than `threshold`. A smaller one is left
 * out, and its square added to `left_out`. Or, `at_random`, it is raised to the threshold with the
 * probability that keeps its expected value. */
static void thin(const Data *data, int64_t block, const vec *residual, float threshold,
                 int at_random, const Sparse *sparse, vec *left_out) {
    typedef uint8_t bytes __attribute__((vector_size(LANES)));
    const int32_t first_row = block * ROWS % sparse->rows;
    /* An entry stays above the threshold or, at random, above a uniform draw from 0 to it. */
    const float least = at_random ? 0 : threshold, spread = (threshold - least) * 0x1p-24f;
    words of_row[VECTORS];
    for (int n = 0; n < ROWS; n++) of_row[n / LANES][n % LANES] = block * ROWS + n + 1;
    UNROLLED(v, VECTORS) of_row[v] = scrambled(of_row[v]);

    for (int64_t c = 0; c < data->classes; c++, residual += VECTORS) {
        const words of_class = scrambled((words){0} + (uint32_t)c + 1) | 1;
        mask stays = {0}; /* bit v of a lane is for that lane of vector v */
        vec squares = {0};
        UNROLLED(v, VECTORS) {
            const vec size = larger(residual[v], -residual[v]);
            const vec luck = __builtin_convertvector((mask)(of_row[v] * of_class >> 8), vec);
            const mask is_large = size > luck * spread + least;
            stays |= is_large & 1 << v;
            squares += choose(is_large, splat(0), size * size);
        }
        left_out[c] += squares;

        const bytes narrow = __builtin_convertvector(stays, bytes);
        Entry *list = sparse->entries + c * sparse->pitch + sparse->counts[c];
        for (int lane = 0; lane < LANES; lane += 8) {
            uint64_t bits = 0;
            memcpy(&bits, (const uint8_t *)&narrow + lane, smaller(LANES, 8));
            for (; bits; bits &= bits - 1) {
                /* A bit's byte is the lane, and its place in that byte is the vector. */
                const int bit = __builtin_ctzll(bits), n = bit % 8 * LANES + lane + bit / 8;
                const float value = ((const float *)residual)[n];
                const float size = fabsf(value) > threshold ? fabsf(value) : threshold;
                *list++ = (Entry){first_row + n, copysignf(size, value)};
            }
        }
        sparse->counts[c] = list - (sparse->entries + c * sparse->pitch);
    }
}

/* As `slot_gradient`, and also adds the thinned residual's gradient in every weight. */
double thinned_gradient(int64_t first, int64_t stride, const Data *data, const Model *model,
                        float threshold, int64_t at_random, vec *residual, vec *gradient,
                        vec *left_out, const Sparse *sparse) {
    const int64_t size = sparse->rows / ROWS;
    double loss = 0;
    for (int64_t start = first * size; start < data->blocks; start += stride * size) {
        for (int64_t block = start; block < start + size && block < data->blocks; block++) {
            if (!data->used[block]) continue;
            const Block x = block_of(data, block, first);
            loss += block_residual(data, model, block, x, residual);
            add_slots(data, model, x, residual, gradient);
            thin(data, block, residual, threshold, at_random, sparse, left_out);
        }
        multiply_group(data, start * ROWS, model->rounded, sparse);
    }
    return loss;
}

/* Adds each class's weighted sum of its own rows. */
void class_sums(int64_t first, int64_t stride, const Data *data, const Sparse *sparse) {
    const int64_t size = sparse->rows, end = data->blocks * ROWS;
    for (int64_t start = first * size; start < end; start += stride * size) {
        for (int32_t n = 0; n < size && start + n < end; n++) {
            const int64_t c = data->labels[start + n], at = c * sparse->pitch + sparse->counts[c]++;
            sparse->entries[at] = (Entry){n, ((const float *)data->weights)[start + n]};
        }
        multiply_group(data, start, 0, sparse);
    }
}
