/* The order of a pass. Any position can be computed alone, so a shuffle takes no memory and can
 * be entered anywhere. */
#ifndef SFIT_DATA_LOADER_ORDER_H
#define SFIT_DATA_LOADER_ORDER_H

#include "kernels/equations/random.h"

typedef struct sfit_order {
    int64_t first, count; /* of the samples */
    bool shuffled;
    uint64_t key;
} sfit_order;

/* A Feistel network: a keyed permutation of the numbers below 4^half_bits. */
static inline uint64_t sfit_feistel(uint64_t key, uint32_t half_bits, uint64_t number) {
    const uint64_t mask = (UINT64_C(1) << half_bits) - 1;
    uint64_t left = number >> half_bits;
    uint64_t right = number & mask;
    for (uint32_t round = 0; round < 8; round++) {
        const uint64_t mixed =
            left ^ (sfit_philox(key, (uint32_t)right, round, 0, 0).word[0] & mask);
        left = right;
        right = mixed;
    }
    return left << half_bits | right;
}

static inline int64_t sfit_order_at(const sfit_order *order, int64_t position) {
    uint64_t number = (uint64_t)position;
    if (order->shuffled) {
        uint32_t half_bits = 4; /* narrower halves mix poorly */
        while (half_bits < 32 && (uint64_t)(order->count - 1) >> (2 * half_bits) != 0) {
            half_bits++;
        }
        /* Following a number's cycle until it is back in range is a permutation of that range. */
        do {
            number = sfit_feistel(order->key, half_bits, number);
        } while (number >= (uint64_t)order->count);
    }
    return order->first + (int64_t)number;
}

/* What one rank reads of an order from `start` on: a contiguous slice of each batch. */
typedef struct sfit_slices {
    sfit_order order;
    int64_t start, batch;
    int32_t rank, ranks;
} sfit_slices;

/* The rows of a batch that go to the ranks below `rank`. The first ranks take one more. */
static inline int64_t sfit_rows_below(int64_t rows, int32_t rank, int32_t ranks) {
    return rows / ranks * rank + (rank < rows % ranks ? rank : rows % ranks);
}

static inline int64_t sfit_rows_of(int64_t rows, int32_t rank, int32_t ranks) {
    return sfit_rows_below(rows, rank + 1, ranks) - sfit_rows_below(rows, rank, ranks);
}

static inline int64_t sfit_slices_count(const sfit_slices *slices) {
    const int64_t left = slices->order.count - slices->start;
    return left / slices->batch * sfit_rows_of(slices->batch, slices->rank, slices->ranks) +
           sfit_rows_of(left % slices->batch, slices->rank, slices->ranks);
}

/* The sample in one row of this rank's slice of a batch. */
static inline int64_t sfit_slices_at(const sfit_slices *slices, int64_t batch, int64_t row) {
    const int64_t first = slices->start + batch * slices->batch;
    const int64_t left = slices->order.count - first;
    const int64_t rows = left < slices->batch ? left : slices->batch;
    return sfit_order_at(&slices->order,
                         first + sfit_rows_below(rows, slices->rank, slices->ranks) + row);
}

#endif
