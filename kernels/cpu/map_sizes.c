#include "kernels/cpu/map_sizes.h"

#include "kernels/cpu/frame_sizes.h"
#include "kernels/equations/loss_terms.h"

static int64_t room_bytes(const sfit_op *op) {
    const sfit_tensor *x = &op->map.x;
    const int64_t floats = (op->kind == SFIT_OP_RESHAPE ? sfit_pixels(x) : 2) * x->channels;
    return sfit_ceil_div(floats, SFIT_LINE_FLOATS) * SFIT_LINE_FLOATS * (int64_t)sizeof(float);
}

void *sfit_map_room(const sfit_op *op, int32_t part) {
    return (char *)op->scratch.data + part * room_bytes(op);
}

int64_t sfit_map_scratch_bytes(const sfit_op *op, int32_t parts) {
    switch (op->kind) {
    case SFIT_OP_RESHAPE:
        return sfit_min(parts, sfit_frames(&op->map.y)) * room_bytes(op);
    case SFIT_OP_BIAS_GRADIENT:
        return parts * room_bytes(op);
    case SFIT_OP_FRAME_NORM:
    case SFIT_OP_FRAME_NORM_BACKWARD:
        return parts * sfit_frame_norm_room_bytes(&op->frame_norm);
    case SFIT_OP_MIX:
    case SFIT_OP_MIX_BACKWARD:
        return sfit_mix_scratch_bytes(op, parts);
    case SFIT_OP_LOSS_GATHER:
    case SFIT_OP_LOSS:
        return sfit_loss_scratch_bytes(op);
    case SFIT_OP_SQUARES:
        return parts * (int64_t)sizeof(double);
    default:
        return 0;
    }
}

int64_t sfit_map_work(const sfit_op *op) {
    switch (op->kind) {
    case SFIT_OP_ZERO:
        return op->zero.bytes / (int64_t)sizeof(float);
    case SFIT_OP_IMPORT:
    case SFIT_OP_EXPORT:
    case SFIT_OP_COPY:
        return sfit_min(sfit_elements(&op->map.x), sfit_elements(&op->map.y));
    case SFIT_OP_SUM_TIME:
    case SFIT_OP_RESTORE:
    case SFIT_OP_BIAS_GRADIENT:
        return sfit_elements(&op->map.x);
    case SFIT_OP_REPEAT:
    case SFIT_OP_ADD:
    case SFIT_OP_RESHAPE:
    case SFIT_OP_DROPOUT:
    case SFIT_OP_ENCODE:
    case SFIT_OP_MASK:
    case SFIT_OP_ACTIVATE:
    case SFIT_OP_ACTIVATE_BACKWARD:
    case SFIT_OP_BIAS:
    case SFIT_OP_RECALL:
        return sfit_elements(&op->map.y);
    case SFIT_OP_FRAME_NORM:
    case SFIT_OP_FRAME_NORM_BACKWARD:
        return sfit_elements(&op->frame_norm.x) * (op->kind == SFIT_OP_FRAME_NORM ? 3 : 6);
    case SFIT_OP_MIX:
    case SFIT_OP_MIX_BACKWARD:
        return sfit_elements(&op->mix.x) *
               (1 + sfit_mix_reach(&op->mix) / (op->kind == SFIT_OP_MIX ? 4 : 2));
    case SFIT_OP_UPSAMPLE:
    case SFIT_OP_UPSAMPLE_BACKWARD:
        return sfit_elements(&op->upsample.y) * (op->upsample.how.bilinear ? 4 : 1);
    case SFIT_OP_POOL:
    case SFIT_OP_POOL_BACKWARD:
        return sfit_elements(&op->pool.y) * op->pool.window.size[0] * op->pool.window.size[1];
    case SFIT_OP_LOSS:
        return op->loss.x.samples * sfit_pixels(&op->loss.x) * op->loss.x.channels;
    case SFIT_OP_LOSS_GATHER:
    case SFIT_OP_LOSS_BACKWARD:
        return sfit_elements(sfit_loss_shape(op));
    case SFIT_OP_SQUARES:
    case SFIT_OP_UPDATE:
        return sfit_elements(&op->update.gradient);
    default:
        return 0;
    }
}
