/* Moving named tensors between PyTorch's layout on the host and ours in the arena. */
#include "base/error.h"
#include "base/hooks.h"
#include "train/net.h"

#include <string.h>

#define FLOAT_BYTES ((int64_t)sizeof(float))

sfit_status sfit_net_put(sfit_net *net, int32_t buffer, int64_t offset, const void *from,
                         size_t bytes, sfit_error *error) {
    const sfit_transfer copy = {sfit_net_address(net, buffer, 0) + offset, from, bytes};
    SFIT_TRY(sfit_world_progress(net->world, error));
    if (!net->plan->step.notes.at[buffer].pinned) {
        return net->runtime->write(net->device, copy, error);
    }
    SFIT_TRY(net->runtime->wait(net->device, error));
    memcpy(copy.to, copy.from, bytes);
    return SFIT_OK;
}

sfit_status sfit_net_get(sfit_net *net, int32_t buffer, int64_t offset, void *to, size_t bytes,
                         sfit_error *error) {
    const sfit_transfer copy = {to, sfit_net_address(net, buffer, 0) + offset, bytes};
    SFIT_TRY(sfit_world_progress(net->world, error));
    if (!net->plan->step.notes.at[buffer].pinned) {
        return net->runtime->read(net->device, copy, error);
    }
    SFIT_TRY(net->runtime->wait(net->device, error));
    memcpy(copy.to, copy.from, bytes);
    return SFIT_OK;
}

typedef struct mover {
    sfit_net *net;
    sfit_piece_callback callback;
    void *context;
    sfit_error *error;
    sfit_status status; /* the first failure; a rank goes on taking part in exchanges after it */
    float *theirs, *ours;

    /* The parcel in hand. */
    const sfit_piece *piece;
    int32_t buffer;
    bool sharded;
    int64_t held_begin, held_end; /* this rank's elements of it */
} mover;

/* Elements of the tensor that move together, and those of them that this rank holds. */
typedef struct stretch {
    int64_t first;
    size_t count;
    int64_t held_from, buffer_offset; /* in elements of the stretch; in bytes of the buffer */
    size_t held_bytes;
} stretch;

/* Transposes each [height][width] matrix in `count` elements. */
static void transpose(float *to, const float *from, size_t count, size_t height, size_t width) {
    for (size_t start = 0; start < count; start += height * width) {
        for (size_t y = 0; y < height; y++) {
            for (size_t x = 0; x < width; x++) {
                to[start + x * height + y] = from[start + y * width + x];
            }
        }
    }
}

static sfit_status fill_stretch(mover *m, stretch s) {
    const sfit_tensor *shape = &m->piece->shape;
    if (m->status != SFIT_OK || s.held_bytes == 0) {
        return SFIT_OK;
    }
    m->status = m->callback(m->context, s.first, s.count, m->theirs, m->error);
    if (m->status == SFIT_OK && m->ours != m->theirs) {
        transpose(m->ours, m->theirs, s.count, (size_t)shape->channels, (size_t)sfit_pixels(shape));
    }
    if (m->status == SFIT_OK) {
        m->status = sfit_net_put(m->net, m->buffer, s.buffer_offset, m->ours + s.held_from,
                                 s.held_bytes, m->error);
    }
    return SFIT_OK;
}

static sfit_status drain_stretch(mover *m, stretch s) {
    const sfit_tensor *shape = &m->piece->shape;
    if (m->sharded) {
        memset(m->ours, 0, s.count * sizeof *m->ours);
    }
    if (m->status == SFIT_OK && s.held_bytes) {
        m->status = sfit_net_get(m->net, m->buffer, s.buffer_offset, m->ours + s.held_from,
                                 s.held_bytes, m->error);
    }
    if (m->sharded) {
        SFIT_TRY(sfit_world_merge(m->net->world, m->ours, s.count * sizeof *m->ours,
                                  "collecting a tensor", m->error));
    }
    if (m->status == SFIT_OK && m->ours != m->theirs) {
        transpose(m->theirs, m->ours, s.count, (size_t)sfit_pixels(shape), (size_t)shape->channels);
    }
    if (m->status == SFIT_OK) {
        m->status = m->callback(m->context, s.first, s.count, m->theirs, m->error);
    }
    return SFIT_OK;
}

/* Only a convolution's filters are laid out differently, each within itself. */
static int64_t stretch_elements(const sfit_shape *shape) {
    int64_t filter = 1;
    for (int32_t axis = 1; shape->rank > 2 && axis < shape->rank; axis++) {
        filter *= shape->dims[axis];
    }
    return sfit_max(SFIT_PIECE_BYTES / FLOAT_BYTES / filter, 1) * filter;
}

typedef sfit_status (*stretch_mover)(mover *m, stretch s);

static sfit_status move_piece(mover *m, int64_t most, stretch_mover move_stretch) {
    const sfit_piece *piece = m->piece;
    const int64_t elements = sfit_elements(&piece->shape);
    for (int64_t done = 0; done < elements; done += most) {
        const int64_t count = sfit_min(most, elements - done);
        const int64_t begin = sfit_max(piece->offset + done, m->held_begin);
        const int64_t end = sfit_min(piece->offset + done + count, m->held_end);
        const stretch s = {.first = piece->first_row * (elements / piece->shape.samples) + done,
                           .count = (size_t)count,
                           .held_from = begin - piece->offset - done,
                           .buffer_offset = (begin - m->held_begin) * FLOAT_BYTES,
                           .held_bytes = (size_t)(sfit_max(end - begin, 0) * FLOAT_BYTES)};
        SFIT_TRY(move_stretch(m, s));
    }
    return SFIT_OK;
}

static sfit_status move_pieces(mover *m, sfit_tensor_part part, int64_t most,
                               stretch_mover move_stretch) {
    const sfit_plan *plan = m->net->plan;
    for (int32_t parcel = 0; parcel < plan->step.parcels.count; parcel++) {
        m->piece = sfit_piece_of(sfit_parcel_at(&plan->target, parcel), part.tensor);
        if (!m->piece) {
            continue;
        }
        const sfit_parcel_buffers *buffers = &plan->step.parcels.at[parcel];
        m->buffer = part.moment == SFIT_NONE ? buffers->values : buffers->moments[part.moment];
        const int64_t held = sfit_elements(&plan->step.notes.at[m->buffer].shape);
        m->sharded = held < sfit_parcel_at(&plan->target, parcel)->elements;
        m->held_begin = m->sharded ? held * sfit_world_rank(m->net->world) : 0;
        m->held_end = m->held_begin + held;
        SFIT_TRY(move_piece(m, most, move_stretch));
    }
    return m->status;
}

static sfit_status move(mover m, sfit_tensor_part part, stretch_mover move_stretch) {
    const sfit_model_tensor_spec *spec = &m.net->plan->target.model->tensors[part.tensor];
    const int64_t most = sfit_min(stretch_elements(&spec->shape), spec->elements);
    if (sfit_tensors_are_callers(&m.net->plan->target)) {
        return SFIT_FAIL(m.error, SFIT_INVALID,
                         "this net works on the caller's tensors, so it has none of its own to "
                         "read, write, save or load");
    }
    m.theirs = sfit_allocate(sfit_net_hooks(m.net), (size_t)most, 2 * sizeof(float));
    sfit_status status = sfit_world_settle(
        m.net->world, m.theirs ? SFIT_OK : SFIT_FAIL_MEMORY(m.error), spec->name, m.error);
    if (status == SFIT_OK && m.theirs) {
        m.ours = spec->shape.rank > 2 ? m.theirs + most : m.theirs;
        status = sfit_world_settle(m.net->world, move_pieces(&m, part, most, move_stretch),
                                   spec->name, m.error);
    }
    sfit_release(m.theirs);
    return status;
}

sfit_status sfit_net_fill(sfit_net *net, sfit_tensor_part part, sfit_piece_callback supply,
                          void *context, sfit_error *error) {
    const mover m = {.net = net, .callback = supply, .context = context, .error = error};
    net->ticket = 0; /* a forward pass on the old values is stale */
    return move(m, part, fill_stretch);
}

sfit_status sfit_net_drain(sfit_net *net, sfit_tensor_part part, sfit_piece_callback take,
                           void *context, sfit_error *error) {
    const mover m = {.net = net, .callback = take, .context = context, .error = error};
    return move(m, part, drain_stretch);
}

static sfit_status find_values(const sfit_net *net, const char *name, size_t count,
                               sfit_tensor_part *part, sfit_error *error) {
    const sfit_model *model = net->plan->target.model;
    *part = (sfit_tensor_part){0, SFIT_NONE};
    SFIT_TRY(sfit_net_require_idle(net, error));
    SFIT_TRY(sfit_model_find_tensor(model, name, &part->tensor, error));
    if (count != (size_t)model->tensors[part->tensor].elements) {
        return SFIT_FAIL(error, SFIT_INVALID, "tensor \"%s\" has %lld elements, not %zu", name,
                         (long long)model->tensors[part->tensor].elements, count);
    }
    return SFIT_OK;
}

static sfit_status copy_out(void *context, int64_t first, size_t count, float *values,
                            sfit_error *error) {
    (void)error;
    memcpy((float *)context + first, values, count * sizeof *values);
    return SFIT_OK;
}

static sfit_status copy_in(void *context, int64_t first, size_t count, float *values,
                           sfit_error *error) {
    (void)error;
    memcpy(values, *(const float **)context + first, count * sizeof *values);
    return SFIT_OK;
}

sfit_status sfit_net_read(sfit_net *net, const char *name, float *values, size_t count,
                          sfit_error *error) {
    sfit_tensor_part part;
    SFIT_TRY(find_values(net, name, count, &part, error));
    return sfit_net_drain(net, part, copy_out, values, error);
}

sfit_status sfit_net_write(sfit_net *net, const char *name, const float *values, size_t count,
                           sfit_error *error) {
    sfit_tensor_part part;
    SFIT_TRY(find_values(net, name, count, &part, error));
    return sfit_net_fill(net, part, copy_in, (void *)&values, error);
}
