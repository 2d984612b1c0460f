/* How X is held: centred, in blocks of ROWS rows, concept-major.
 *
 * Each float is split into an upper half, which is its nearest bfloat16, and the signed remainder.
 * A block has all its upper halves first, so a pass that can do with `rounded` values reads half
 * the memory, and no second copy is needed.
 */

#pragma once

#include "vectors.h"

#define VECTORS 8 /* of one concept in one block */
#define ROWS (VECTORS * LANES)
#define PAIRS (VECTORS / 2) /* a word holds the same half of two rows */
#define UPPER 0xffff0000u
#define AHEAD 8 /* slots or rows between asking for memory and using it */
#define CACHE_LINE 16 /* floats */

/* Rows as they were given. */
typedef struct {
    int64_t count, width;
    const float *values; /* count x width */
    const float *mean;   /* which is subtracted from each */
} Rows;

typedef struct {
    int64_t blocks, concepts, classes;
    words *x;              /* blocks x 2 x concepts x PAIRS; concepts is a multiple of TILE */
    const Rows *streamed;  /* if not null, x has room for just one block of these for each thread */
    const int32_t *labels; /* for the softmax, blocks x ROWS; else null */
    const vec *targets;    /* for sigmoids, blocks x classes x ROWS; else null */
    const vec *weights;    /* shaped like whichever of those two is given */
    const uint8_t *used;   /* for each block, whether any weight in it is above zero */
} Data;

typedef struct {
    const words *upper, *lower; /* concepts x PAIRS */
} Block;

INLINE vec sum_vectors(const vec *v) {
    return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
}

/* One of a concept's VECTORS. */
INLINE vec rows_of(Block x, int64_t concept, int v, int rounded) {
    const words *upper = x.upper + concept * PAIRS, *lower = x.lower + concept * PAIRS;
    words value = upper[v / 2], rest = lower[v / 2];
    if (v % 2) value <<= 16, rest <<= 16;
    else value &= UPPER;
    if (!rounded) value += (words)((mask)rest >> 16);
    return (vec)value;
}

/* The centred values of LANES rows from `top` in LANES concepts from `left`, concept-major.
 * Past the last row or concept they are zero. */
INLINE void read_square(const Rows *rows, int64_t top, int64_t left, vec square[LANES]) {
    const float *from = rows->values + top * rows->width + left, *mean = rows->mean + left;
    if (top + LANES <= rows->count && left + LANES <= rows->width) {
        UNROLLED(n, LANES) square[n] = unaligned(from + n * rows->width) - unaligned(mean);
    } else {
        float edge[LANES][LANES] = {{0}};
        for (int n = 0; n < smaller(rows->count - top, LANES); n++)
            for (int k = 0; k < smaller(rows->width - left, LANES); k++)
                edge[n][k] = from[n * rows->width + k] - mean[k];
        UNROLLED(n, LANES) square[n] = unaligned(edge[n]);
    }
    transpose(square);
}

/* Fills one block with the rows from `top`. It goes along LANES rows at a time, which are few
 * enough for the processor to read ahead in each. */
static void pack_block(const Rows *rows, int64_t top, int64_t concepts, words *upper) {
    words *lower = upper + concepts * PAIRS;
    for (int v = 0; v < VECTORS; v++)
        for (int64_t left = 0; left < concepts; left += LANES) {
            vec square[LANES];
            read_square(rows, top + v * LANES, left, square);
            UNROLLED(k, LANES) if (left + k < concepts) {
                const int64_t at = (left + k) * PAIRS + v / 2;
                const words bits = (words)square[k], nearest = bits + 0x8000;
                if (v % 2) upper[at] |= nearest >> 16, lower[at] |= bits & ~UPPER;
                else upper[at] = nearest & UPPER, lower[at] = bits << 16;
            }
        }
}

void pack_rows(int64_t first, int64_t stride, const Rows *rows, int64_t concepts, words *x) {
    for (int64_t block = first; block * ROWS < rows->count; block += stride)
        pack_block(rows, block * ROWS, concepts, x + block * concepts * VECTORS);
}

INLINE Block block_at(const Data *data, int64_t place) {
    const words *upper = data->x + place * data->concepts * VECTORS;
    return (Block){upper, upper + data->concepts * PAIRS};
}

/* A streamed block is packed just before its use, so that it never leaves the thread's cache. */
static Block block_of(const Data *data, int64_t block, int64_t thread) {
    if (!data->streamed) return block_at(data, block);
    pack_block(data->streamed, block * ROWS, data->concepts, (words *)block_at(data, thread).upper);
    return block_at(data, thread);
}

/* Where a block's values begin, to ask for them early. It need not exist. */
INLINE const float *address_of(const Data *data, int64_t block) {
    const Rows *rows = data->streamed;
    block = smaller(block, data->blocks - 1);
    if (rows) return rows->values + block * ROWS * rows->width;
    return (const float *)block_at(data, block).upper;
}
