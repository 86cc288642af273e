/* Collectives as calls in the schedule. */
#include "compile/emit.h"

static sfit_exchange_call *begin_exchange(sfit_emitter *e, sfit_exchange_kind kind,
                                          int32_t ticket) {
    sfit_exchange_call *call = &sfit_emit_off_device(e, SFIT_CALL_EXCHANGE)->exchange;
    call->what = (sfit_exchange){.kind = kind, .ticket = ticket, .label = e->label};
    return call;
}

/* Only a handful are ever in flight, so the tickets can simply take turns. */
static int32_t next_ticket(sfit_emitter *e) {
    return e->tickets++ % SFIT_EXCHANGE_TICKETS;
}

void sfit_emit_use_own_shard(sfit_emitter *e, sfit_tensor *operand, int32_t parcel, int32_t whole) {
    const sfit_tensor shape = sfit_flat_shape(e->target, parcel, true);
    sfit_emit_use_part(e, operand, shape,
                       (sfit_binding){.buffer = whole,
                                      .access = SFIT_MODIFY,
                                      .rank_stride = sfit_tensor_bytes(&shape)});
}

sfit_flight sfit_emit_start(sfit_emitter *e, sfit_exchange_kind kind, int32_t parcel, int32_t whole,
                            int32_t shard) {
    const sfit_flight flight = {next_ticket(e), parcel, whole, shard};
    const bool fills_whole = kind == SFIT_ALL_GATHER && shard != whole;
    e->label = sfit_parcel_at(e->target, parcel)->name;
    sfit_exchange_call *call = begin_exchange(e, kind, flight.ticket);
    sfit_emit_use(e, &call->whole, whole, fills_whole ? SFIT_WRITE : SFIT_MODIFY);
    if (shard == whole) {
        sfit_emit_use_own_shard(e, &call->shard, parcel, whole);
    } else {
        sfit_emit_use(e, &call->shard, shard, fills_whole ? SFIT_READ : SFIT_WRITE);
    }
    sfit_emit_end_off_device(e);
    return flight;
}

/* The wait uses both buffers, which keeps them alive for as long as the exchange does. */
void sfit_emit_wait(sfit_emitter *e, sfit_flight *flight) {
    if (flight->ticket == SFIT_NONE) {
        return;
    }
    sfit_exchange_call *call = begin_exchange(e, SFIT_EXCHANGE_WAIT, flight->ticket);
    sfit_emit_use(e, &call->whole, flight->whole, SFIT_MODIFY);
    sfit_emit_use(e, &call->shard, flight->shard, SFIT_MODIFY);
    sfit_emit_end_off_device(e);
    flight->ticket = SFIT_NONE;
}

static void sum_over_ranks(sfit_emitter *e, int32_t buffer, bool doubles, bool first_only) {
    if (e->target->ranks == 1) {
        return;
    }
    sfit_flight flight = {next_ticket(e), SFIT_NONE, buffer, SFIT_NONE};
    sfit_exchange_call *call = begin_exchange(e, SFIT_ALL_REDUCE, flight.ticket);
    call->what.doubles = doubles;
    sfit_emit_use(e, &call->whole, buffer, SFIT_MODIFY);
    if (first_only) {
        call->whole = sfit_raw_shape(1, 1, sizeof(double) / sizeof(float), 1);
    }
    sfit_emit_end_off_device(e);
    sfit_emit_wait(e, &flight);
}

void sfit_emit_sum_over_ranks(sfit_emitter *e, int32_t buffer, bool first_only) {
    sum_over_ranks(e, buffer, true, first_only);
}

void sfit_emit_sum_floats_over_ranks(sfit_emitter *e, int32_t buffer) {
    sum_over_ranks(e, buffer, false, false);
}
