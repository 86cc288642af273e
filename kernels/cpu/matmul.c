/* Products of two activations. Where both are spikes, each sum is the count of the bits that two
 * lines share. Otherwise small blocks of both are widened to floats for the convolutions' matrix
 * product: a block is used for up to 96 lines of the other, so widening it costs little. */
#include "kernels/cpu/products/vectors.h"

#include "kernels/cpu/axes_sizes.h"
#include "kernels/cpu/patch.h"
#include "kernels/equations/bit_rows.h"

#define WORD_BITS 64

/* One factor's lines of a tile, over some of the depth. */
typedef struct block {
    sfit_factor factor;
    int64_t frame, head;
    sfit_range lines, depth;
    void *room;
} block;

typedef struct tile_job {
    sfit_matmul_tile most;
    block of[2];
    float *spare;
    float *sums; /* [second's lines][most.lines[0]], as y has them */
    float *results;
} tile_job;

static sfit_patch patch_of(const block *b) {
    const sfit_range pixels = b->factor.lines_are_pixels ? b->lines : b->depth;
    const sfit_range channels = b->factor.lines_are_pixels ? b->depth : b->lines;
    return (sfit_patch){pixels.begin, (int32_t)length_of(pixels),
                        (int32_t)(b->head * b->factor.head_channels + channels.begin),
                        (int32_t)length_of(channels)};
}

/* ---- Spikes with spikes -------------------------------------------------------------------- */

/* Makes each line a string of `words` words, padded with zeros. */
static void line_up_bits(const block *b, int64_t words) {
    const sfit_tensor *t = &b->factor.tensor;
    const sfit_patch patch = patch_of(b);
    const int64_t row = b->frame * sfit_pixels(t) + patch.pixel;
    const int64_t lines = length_of(b->lines);
    uint64_t *strings = b->room;
    memset(strings, 0, (size_t)(lines * words) * sizeof *strings);
    for (int64_t p = 0; p < patch.pixels; p += 32) {
        for (int64_t c = 0; c < patch.width; c += 32) {
            uint32_t square[32] = {0};
            for (int64_t i = 0; i < sfit_min(32, patch.pixels - p); i++) {
                square[i] = sfit_bits_at(t, row + p + i, patch.channel + c, patch.width - c);
            }
            if (!b->factor.lines_are_pixels) {
                sfit_transpose_bits(square);
            }
            const int64_t line = b->factor.lines_are_pixels ? p : c;
            const uint64_t deep = (uint64_t)(b->factor.lines_are_pixels ? c : p);
            uint64_t *first = strings + line * words + deep / WORD_BITS;
            for (int64_t i = 0; i < sfit_min(32, lines - line); i++) {
                first[i * words] |= (uint64_t)square[i] << deep % WORD_BITS;
            }
        }
    }
}

static void count_shared_bits(const tile_job *j) {
    enum {
        TOGETHER = 4 /* lines, whose counts do not wait for each other */
    };
    const int64_t words = sfit_ceil_div(length_of(j->of[0].depth), WORD_BITS);
    const int64_t lines = sfit_ceil_to(length_of(j->of[0].lines), TOGETHER);
    line_up_bits(&j->of[0], words);
    line_up_bits(&j->of[1], words);
    for (int64_t pixel = 0; pixel < length_of(j->of[1].lines); pixel++) {
        const uint64_t *second = (const uint64_t *)j->of[1].room + pixel * words;
        for (int64_t line = 0; line < lines; line += TOGETHER) {
            const uint64_t *first = (const uint64_t *)j->of[0].room + line * words;
            int32_t counts[TOGETHER] = {0};
            for (int64_t k = 0; k < words; k++) {
                UNROLLED for (int i = 0; i < TOGETHER; i++) {
                    counts[i] += __builtin_popcountll(first[i * words + k] & second[k]);
                }
            }
            UNROLLED for (int i = 0; i < TOGETHER; i++) {
                j->sums[pixel * j->most.lines[0] + line + i] += (float)counts[i];
            }
        }
    }
}

/* ---- Anything else ------------------------------------------------------------------------- */

static void widen(const block *b, float *to, int64_t pitch) {
    const sfit_patch patch = patch_of(b);
    VARIANT(load_rows)(&b->factor.tensor, b->frame, &patch, to, pitch);
}

/* The product takes its vectors along y's channels, so it needs [depth][lines]. */
static void widen_first(const tile_job *j) {
    const block *b = &j->of[0];
    const int64_t pitch = j->most.lines[0];
    if (!b->factor.lines_are_pixels) {
        widen(b, b->room, pitch);
        return;
    }
    widen(b, j->spare, j->most.depth);
    for (int64_t line = 0; line < length_of(b->lines); line += LANES) {
        for (int64_t k = 0; k < length_of(b->depth); k += LANES) {
            copy_transposed(j->spare + line * j->most.depth + k, j->most.depth,
                            lanes_left(line, length_of(b->lines)),
                            lanes_left(k, length_of(b->depth)), (float *)b->room + k * pitch + line,
                            pitch);
        }
    }
}

static void multiply_floats(const tile_job *j) {
    const block *second = &j->of[1];
    const bool by_lines = second->factor.lines_are_pixels;
    const int64_t pitch = by_lines ? j->most.depth : j->most.lines[1];
    widen_first(j);
    widen(second, second->room, pitch);
    VARIANT(gemm)
    (&(sfit_gemm){.a = second->room,
                  .b = j->of[0].room,
                  .c = j->sums,
                  .rows = length_of(second->lines),
                  .columns = length_of(j->of[0].lines),
                  .depth = length_of(second->depth),
                  .a_pitch = by_lines ? pitch : 1,
                  .a_step = by_lines ? 1 : pitch,
                  .b_pitch = j->most.lines[0],
                  .c_pitch = j->most.lines[0],
                  .add = second->depth.begin > 0});
}

/* ---- Tiles --------------------------------------------------------------------------------- */

static void sum_tile(tile_job *j, bool counts) {
    const int64_t depth = j->of[0].factor.depth;
    const int64_t stretch = j->most.depth * (counts ? 32 : 1); /* a float's room holds 32 bits */
    fill_floats(j->sums, 0.0F, counts ? j->most.lines[0] * j->most.lines[1] : 0);
    for (int64_t done = 0; done < depth; done += stretch) {
        j->of[0].depth = j->of[1].depth = (sfit_range){done, sfit_min(done + stretch, depth)};
        (counts ? count_shared_bits : multiply_floats)(j);
    }
}

static void store_tile(const sfit_op *op, const tile_job *j) {
    const block *first = &j->of[0];
    const float gain = sfit_matmul_gain(&op->matmul);
    const sfit_patch patch = {j->of[1].lines.begin, (int32_t)length_of(j->of[1].lines),
                              (int32_t)(first->head * first->factor.lines + first->lines.begin),
                              (int32_t)length_of(first->lines)};
    for (int64_t p = 0; p < patch.pixels; p++) {
        const float *sums = j->sums + p * j->most.lines[0];
        float *results = j->results + p * patch.width;
        SIMD for (int64_t c = 0; c < patch.width; c++) {
            results[c] = gain * sums[c];
        }
    }
    VARIANT(store)(&op->matmul.y, first->frame, &patch, j->results, op->accumulate);
}

static tile_job job_for(const sfit_op *op, sfit_cpu_part part) {
    tile_job j = {.most = sfit_matmul_tile_of(&op->matmul)};
    float *room = (float *)op->scratch.data + part.index * sfit_matmul_part_floats(j.most);
    /* The product also reads the padding of the first block, where a subnormal would be slow. */
    fill_floats(room, 0.0F, j.most.lines[0] * j.most.depth);
    for (int which = 0; which < 2; which++) {
        j.of[which] = (block){.factor = sfit_factor_of(&op->matmul, which), .room = room};
        room += j.most.lines[which] * j.most.depth;
    }
    j.spare = room;
    j.sums = j.spare + j.most.lines[0] * j.most.depth;
    j.results = j.sums + j.most.lines[0] * j.most.lines[1];
    return j;
}

void VARIANT(matmul)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_matmul_args *a = &op->matmul;
    tile_job j = job_for(op, part);
    const int64_t across[2] = {sfit_ceil_div(j.of[0].factor.lines, j.most.lines[0]),
                               sfit_ceil_div(j.of[1].factor.lines, j.most.lines[1])};
    const int64_t in_band = a->how.heads * across[0]; /* of pixels, which is one piece of memory */
    const sfit_range tiles = sfit_share(sfit_frames(&a->y) * across[1] * in_band, 1, part);
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++) {
        const int64_t index[2] = {tile % across[0], tile / in_band % across[1]};
        for (int which = 0; which < 2; which++) {
            block *b = &j.of[which];
            b->frame = tile / in_band / across[1];
            b->head = tile % in_band / across[0];
            b->lines.begin = index[which] * j.most.lines[which];
            b->lines.end = sfit_min(b->lines.begin + j.most.lines[which], b->factor.lines);
        }
        sum_tile(&j, sfit_matmul_counts_bits(a));
        store_tile(op, &j);
    }
}
