/* Writing a checkpoint. Every rank hands over its pieces, and rank 0 writes them. */
#include "base/error.h"
#include "base/hooks.h"
#include "comm/comm.h"
#include "data/file.h"
#include "train/checkpoint.h"

#include <jansson.h>
#include <stdio.h>

static sfit_status add_part(sfit_checkpoint_parts *list, const sfit_model *model,
                            sfit_tensor_part part, sfit_error *error) {
    const sfit_model_tensor_spec *spec = &model->tensors[part.tensor];
    const char *name = part.moment == SFIT_NONE
                           ? sfit_text(&model->hooks, "%s", spec->name)
                           : sfit_text(&model->hooks, "%s.moment%d", spec->name, part.moment);
    if (!name) {
        return SFIT_FAIL_MEMORY(error);
    }
    list->parts[list->count] = part;
    list->stored[list->count++] = (sfit_stored_tensor){
        .name = name, .dtype = SFIT_DTYPE_F32, .shape = sfit_stored_shape_of(&spec->shape)};
    return SFIT_OK;
}

sfit_status sfit_checkpoint_parts_list(const sfit_model *model, sfit_checkpoint_parts *list,
                                       sfit_error *error) {
    const int32_t moments = sfit_optimizer_moments(&model->optimizer);
    const size_t most = model->tensor_count * (size_t)(1 + moments) + 1;
    *list =
        (sfit_checkpoint_parts){.parts = sfit_allocate(&model->hooks, most, sizeof *list->parts),
                                .stored = sfit_allocate(&model->hooks, most, sizeof *list->stored)};
    if (!list->parts || !list->stored) {
        return SFIT_FAIL_MEMORY(error);
    }
    for (int32_t tensor = 0; (size_t)tensor < model->tensor_count; tensor++) {
        SFIT_TRY(add_part(list, model, (sfit_tensor_part){tensor, SFIT_NONE}, error));
        for (int32_t moment = 0; model->tensors[tensor].trained && moment < moments; moment++) {
            SFIT_TRY(add_part(list, model, (sfit_tensor_part){tensor, moment}, error));
        }
    }
    list->stored[list->count] =
        (sfit_stored_tensor){.name = "crc32", .dtype = SFIT_DTYPE_U32, .shape = {1, {1}}};
    return SFIT_OK;
}

void sfit_checkpoint_parts_free(sfit_checkpoint_parts *list) {
    for (size_t at = 0; at < list->count; at++) {
        sfit_release(list->stored[at].name);
    }
    sfit_release(list->stored);
    sfit_release(list->parts);
}

typedef struct saving {
    sfit_checkpoint_parts list;
    sfit_safetensors_writer *writer; /* NULL on all ranks but 0 */
    uint32_t crc;
    bool is_moment;
} saving;

static sfit_status describe_counters(sfit_net *net, char *text, size_t size, sfit_error *error) {
    sfit_control control;
    SFIT_TRY(sfit_net_get(net, net->plan->step.control, 0, &control, sizeof control, error));
    const double loss_scale = net->plan->target.real == SFIT_F16 ? control.loss_scale : 0;
    json_t *counters = json_pack(
        SFIT_CHECKPOINT_COUNTERS((json_int_t)net->training_steps, (json_int_t)net->seed,
                                 (json_int_t)control.updates, loss_scale, control.clean_steps));
    const size_t length = json_dumpb(counters, text, size, JSON_COMPACT);
    json_decref(counters);
    if (length == 0 || length >= size) {
        return SFIT_FAIL_MEMORY(error);
    }
    text[length] = '\0';
    return SFIT_OK;
}

static sfit_status begin(sfit_net *net, const char *path, const char *state, saving *self,
                         sfit_error *error) {
    const sfit_model *model = net->plan->target.model;
    SFIT_TRY(sfit_checkpoint_parts_list(model, &self->list, error));
    if (sfit_world_rank(net->world) != 0) {
        return SFIT_OK;
    }
    char counters[256];
    SFIT_TRY(describe_counters(net, counters, sizeof counters, error));
    const char *const metadata[] = {
        "checkpoint", SFIT_CHECKPOINT_FORMAT, "counters", counters, "model", model->json,
        "state",      state ? state : "",     NULL};
    sfit_safetensors_writer *writer = NULL;
    SFIT_TRY(sfit_safetensors_begin(&model->hooks, path, self->list.stored, self->list.count + 1,
                                    metadata, &writer, error));
    self->writer = writer;
    self->crc = sfit_safetensors_header_crc(writer);
    return SFIT_OK;
}

static sfit_status append(void *context, int64_t first, size_t count, float *values,
                          sfit_error *error) {
    (void)first;
    saving *self = context;
    if (!self->writer) {
        return SFIT_OK;
    }
    SFIT_TRY(self->is_moment ? SFIT_OK : sfit_require_finite_weights(values, count, error));
    sfit_crc_add(&self->crc, values, count * sizeof *values);
    return sfit_safetensors_append(self->writer, values, count * sizeof *values, error);
}

static sfit_status commit(const saving *self, const char *previous, sfit_error *error) {
    if (!self->writer) {
        return SFIT_OK;
    }
    SFIT_TRY(sfit_safetensors_append(self->writer, &self->crc, sizeof self->crc, error));
    return sfit_safetensors_commit_keeping(self->writer, previous, error);
}

sfit_status sfit_net_checkpoint(sfit_net *net, const char *path, const char *previous,
                                const char *state, sfit_error *error) {
    SFIT_TRY(sfit_net_require_whole_step(net, error));
    if (!net->plan->target.trains) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "a net planned for inference has no training to checkpoint");
    }
    SFIT_TRY(sfit_net_agree_on_replicas(net, error));
    saving self = {0};
    sfit_world_await_files(net->world, true);
    sfit_status status = sfit_world_settle(net->world, begin(net, path, state, &self, error),
                                           "beginning a checkpoint", error);
    for (size_t at = 0; status == SFIT_OK && at < self.list.count; at++) {
        self.is_moment = self.list.parts[at].moment != SFIT_NONE;
        status = sfit_net_drain(net, self.list.parts[at], append, &self, error);
    }
    if (status == SFIT_OK) {
        status = sfit_world_settle(net->world, commit(&self, previous, error),
                                   "finishing a checkpoint", error);
    }
    sfit_safetensors_end(self.writer);
    sfit_world_await_files(net->world, false);
    sfit_checkpoint_parts_free(&self.list);
    return status;
}
