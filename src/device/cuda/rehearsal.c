#include "device/cuda/rehearsal.h"

#include "base/error.h"
#include "device/cuda/copies.h"
#include "kernels/cuda/geometry.h"

#include <string.h>

sfit_status sfit_cuda_rehearsal_add(sfit_cuda_rehearsal *rehearsal, const sfit_op *op,
                                    const sfit_hooks *hooks, sfit_error *error) {
    for (size_t i = 0; i < rehearsal->count; i++) {
        const sfit_op *known = &rehearsal->ops[i];
        /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,cert-*): at worst it runs twice */
        const bool alike = memcmp(&known->conv, &op->conv, sizeof op->conv) == 0;
        if (alike && known->kind == op->kind && known->scratch_bytes == op->scratch_bytes) {
            return SFIT_OK;
        }
    }
    sfit_op *grown = sfit_resize(hooks, rehearsal->ops, rehearsal->count + 1, sizeof *grown);
    if (!grown) {
        return SFIT_FAIL_MEMORY(error);
    }
    grown[rehearsal->count++] = *op;
    rehearsal->ops = grown;
    return SFIT_OK;
}

/* The scratch, the result, and then both inputs at one address. The bias gets no data. */
static bool lay_out(sfit_op *op, char *arena, uint64_t arena_bytes) {
    sfit_tensor *operands[] = {&op->conv.y, &op->conv.x, &op->conv.weight};
    const int pass = sfit_cuda_pass(op->kind);
    const int64_t result_offset = sfit_cuda_align(op->scratch_bytes);
    const int64_t input_offset = result_offset + sfit_cuda_align(sfit_tensor_bytes(operands[pass]));
    for (int i = 0; i < 3; i++) {
        const int64_t offset = i == pass ? result_offset : input_offset;
        if ((uint64_t)(offset + sfit_tensor_bytes(operands[i])) > arena_bytes) {
            return false;
        }
        operands[i]->data = arena + offset;
    }
    op->scratch.data = arena;
    op->accumulate = false;
    return true;
}

sfit_status sfit_cuda_rehearse(const sfit_cuda_rehearsal *rehearsal, sfit_cuda_graph_cache *graphs,
                               char *arena, uint64_t arena_bytes, sfit_error *error) {
    for (size_t i = 0; i < rehearsal->count; i++) {
        sfit_op op = rehearsal->ops[i];
        if (lay_out(&op, arena, arena_bytes)) {
            SFIT_TRY(sfit_cuda_graph_cache_launch(graphs, &op, "rehearsal", error));
        }
    }
    return sfit_cuda_queue_drain(graphs->queue, graphs->queue->compute, error);
}
