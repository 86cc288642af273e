/* Cancelling a batch part-way. Before its first update, all that it has changed is the optimizer's
 * control and the norms' running statistics, which are small enough to copy at every step. */
#include "train/net.h"

#include <string.h>

typedef enum direction {
    MEASURE,
    REMEMBER,
    UNDO
} direction;

/* `data` is only used if there is something to copy. */
static size_t move(const sfit_net *net, void *data, size_t bytes, size_t offset, direction way) {
    if (way == REMEMBER) {
        memcpy(net->undo + offset, data, bytes);
    } else if (way == UNDO) {
        memcpy(data, net->undo + offset, bytes);
    }
    return offset + bytes;
}

static size_t move_buffer(const sfit_net *net, int32_t buffer, size_t offset, direction way) {
    void *data = way == MEASURE ? NULL : sfit_net_address(net, buffer, 0);
    return move(net, data, sfit_net_bytes(net, buffer, 1), offset, way);
}

static size_t move_statistics(const sfit_net *net, int32_t index, size_t offset, direction way) {
    const sfit_parcel *parcel = sfit_parcel_at(&net->plan->target, index);
    if (!sfit_tensors_are_callers(&net->plan->target)) {
        return move_buffer(net, net->plan->step.parcels.at[index].values, offset, way);
    }
    for (int32_t at = 0; at < parcel->piece_count; at++) {
        const sfit_piece *piece = &parcel->pieces[at];
        offset = move(net, net->tensors[piece->tensor], (size_t)sfit_tensor_bytes(&piece->shape),
                      offset, way);
    }
    return offset;
}

static size_t move_all(const sfit_net *net, direction way) {
    const sfit_executable *step = &net->plan->step;
    size_t bytes = move_buffer(net, step->control, 0, way);
    for (int32_t parcel = 0; parcel < step->parcels.count; parcel++) {
        if (sfit_parcel_at(&net->plan->target, parcel)->running) {
            bytes = move_statistics(net, parcel, bytes, way);
        }
    }
    return bytes;
}

/* Ranks could not stop at the same op, and a GPU's batch is queued long before it has run. */
bool sfit_net_allocate_undo(sfit_net *net) {
    const sfit_target *target = &net->plan->target;
    if (net->world || !target->costs->on_host || target->streaming) {
        return true;
    }
    net->undo = sfit_allocate(sfit_net_hooks(net), 1, move_all(net, MEASURE));
    return net->undo != NULL;
}

void sfit_net_remember(sfit_net *net) {
    if (net->undo) {
        move_all(net, REMEMBER);
    }
}

void sfit_net_undo(sfit_net *net) {
    move_all(net, UNDO);
}

void sfit_net_cancel(sfit_net *net) {
    __atomic_store_n(&net->cancelled, true, __ATOMIC_RELAXED);
}

bool sfit_net_take_cancellation(sfit_net *net) {
    return __atomic_exchange_n(&net->cancelled, false, __ATOMIC_RELAXED);
}
