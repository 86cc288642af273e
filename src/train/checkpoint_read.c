/* Verifying a checkpoint and restoring a net from it. Each rank reads the pieces that it holds. */
#include "base/error.h"
#include "base/hooks.h"
#include "base/versioned.h"
#include "comm/comm.h"
#include "data/stored.h"
#include "train/checkpoint.h"

#include <jansson.h>

struct sfit_checkpoint {
    sfit_hooks hooks;
    sfit_safetensors *file;
    const char *path; /* the file's */
    uint32_t crc;
    json_t *model;
    const char *state;
    json_int_t steps, seed, updates;
    double loss_scale;
    int clean_steps;
};

static sfit_status fail_damaged(const char *path, const char *symptom, sfit_error *error) {
    return SFIT_FAIL(error, SFIT_INVALID, "%s is damaged or is no checkpoint: %s", path, symptom);
}

static sfit_status verify(sfit_checkpoint *self, sfit_world *world, sfit_error *error) {
    const uint64_t stretch = UINT64_C(1) << 24U;
    const sfit_file *file = sfit_safetensors_file(self->file);
    const uint64_t end = file->size - sizeof self->crc;
    uint32_t crc = 0;
    for (uint64_t at = 0; at < end; at += stretch) {
        SFIT_TRY(sfit_file_crc(file, at, end - at < stretch ? end - at : stretch, &crc, error));
        SFIT_TRY(sfit_world_progress(world, error));
    }
    SFIT_TRY(sfit_file_read(file, end, &self->crc, sizeof self->crc, error));
    return crc == self->crc ? SFIT_OK : fail_damaged(self->path, "its checksum is wrong", error);
}

static json_t *parse_metadata(const sfit_checkpoint *self, const char *key) {
    return json_loads(sfit_safetensors_metadata(self->file, key), 0, NULL);
}

static sfit_status read_metadata(sfit_checkpoint *self, sfit_error *error) {
    const char *format = sfit_safetensors_metadata(self->file, "checkpoint");
    if (format && strcmp(format, SFIT_CHECKPOINT_FORMAT) != 0) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "%s has format %s, but spikefit %s reads formats up to %s; use a newer "
                         "spikefit",
                         self->path, format, sfit_version(), SFIT_CHECKPOINT_FORMAT);
    }
    self->state = sfit_safetensors_metadata(self->file, "state");
    self->model = parse_metadata(self, "model");
    json_t *counters = parse_metadata(self, "counters");
    const int unpacked =
        json_unpack(counters, SFIT_CHECKPOINT_COUNTERS(&self->steps, &self->seed, &self->updates,
                                                       &self->loss_scale, &self->clean_steps));
    json_decref(counters);
    const bool sane = self->updates >= 0 && self->updates <= self->steps &&
                      self->steps < INT64_MAX / 2 && self->loss_scale >= 0 &&
                      self->clean_steps >= 0 && self->clean_steps < SFIT_LOSS_SCALE_GROWTH_STEPS;
    if (!format || !self->state || !json_is_object(self->model) || unpacked != 0 || !sane) {
        return fail_damaged(self->path, "its metadata is not valid", error);
    }
    return SFIT_OK;
}

static sfit_status load(sfit_checkpoint *self, const char *path, sfit_world *world,
                        sfit_error *error) {
    SFIT_TRY(sfit_safetensors_open(&self->hooks, path, &self->file, error));
    self->path = sfit_safetensors_file(self->file)->path;
    SFIT_TRY(verify(self, world, error));
    return read_metadata(self, error);
}

static sfit_status create(const sfit_hooks *given, sfit_checkpoint **self, sfit_error *error) {
    sfit_hooks hooks;
    SFIT_TRY(sfit_hooks_read(given, &hooks, error));
    *self = sfit_allocate(&hooks, 1, sizeof **self);
    if (!*self) {
        return SFIT_FAIL_MEMORY(error);
    }
    (*self)->hooks = hooks;
    return SFIT_OK;
}

sfit_status sfit_checkpoint_open(const char *path, const sfit_checkpoint_options *options,
                                 sfit_checkpoint **checkpoint, sfit_error *error) {
    *checkpoint = NULL;
    sfit_checkpoint_options known;
    sfit_versioned_read(&known, sizeof known, options);
    sfit_world *world = known.world;
    sfit_checkpoint *self = NULL;
    sfit_status status = create(known.hooks, &self, error);
    sfit_world_await_files(world, true);
    status = status == SFIT_OK ? load(self, path, world, error) : status;
    sfit_world_await_files(world, false);
    status = sfit_world_settle(world, status, "opening a checkpoint", error);
    if (self && status == SFIT_OK) {
        status = sfit_world_agree(world, &self->crc, sizeof self->crc, "the checkpoint", error);
    }
    if (status == SFIT_OK) {
        *checkpoint = self;
    } else {
        sfit_checkpoint_destroy(self);
    }
    return status;
}

void sfit_checkpoint_destroy(sfit_checkpoint *checkpoint) {
    if (checkpoint) {
        json_decref(checkpoint->model);
        sfit_safetensors_close(checkpoint->file);
        sfit_release(checkpoint);
    }
}

void sfit_checkpoint_describe(const sfit_checkpoint *checkpoint, sfit_checkpoint_info *info) {
    const sfit_checkpoint_info ours = {.steps = checkpoint->steps,
                                       .seed = (uint64_t)checkpoint->seed,
                                       .state = checkpoint->state,
                                       .model =
                                           sfit_safetensors_metadata(checkpoint->file, "model")};
    sfit_versioned_write(info, &ours, sizeof ours);
}

/* A key of `one` that `other` lacks or gives another value; NULL if there is none. */
static const char *unmatched_key(json_t *one, const json_t *other) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(one, key, value) {
        if (!json_equal(value, json_object_get(other, key))) {
            return key;
        }
    }
    return NULL;
}

sfit_status sfit_checkpoint_check(const sfit_checkpoint *checkpoint, const sfit_model *model,
                                  sfit_error *error) {
    json_t *ours = json_loads(model->json, 0, NULL);
    if (!ours) {
        return SFIT_FAIL_MEMORY(error);
    }
    /* A run without `resize` had data of the model's size, which resizing leaves as it is. So a
     * model that has gained the key, as the installed dvs-vgg has since 0.1.0, still resumes it. */
    if (!json_object_get(json_object_get(checkpoint->model, "input"), "resize")) {
        (void)json_object_del(json_object_get(ours, "input"), "resize");
    }
    /* The `dtype` only says how a batch is held, so a run that met too large a value can go on. */
    json_t *dtype = json_object_get(json_object_get(checkpoint->model, "input"), "dtype");
    (void)json_object_del(json_object_get(ours, "input"), "dtype");
    if (dtype && json_object_set(json_object_get(ours, "input"), "dtype", dtype) != 0) {
        json_decref(ours);
        return SFIT_FAIL_MEMORY(error);
    }
    const char *key = unmatched_key(ours, checkpoint->model);
    key = key ? key : unmatched_key(checkpoint->model, ours);
    const sfit_status status =
        key ? SFIT_FAIL(error, SFIT_INVALID, "%s was saved with another model: \"%s\" has changed",
                        checkpoint->path, key)
            : SFIT_OK;
    json_decref(ours);
    return status;
}

static sfit_status find_parts(const sfit_net *net, const sfit_checkpoint *checkpoint,
                              sfit_checkpoint_parts *list, sfit_error *error) {
    if (!net->plan->target.trains) {
        return SFIT_FAIL(error, SFIT_INVALID, "a net planned for inference cannot resume training");
    }
    SFIT_TRY(sfit_checkpoint_check(checkpoint, net->plan->target.model, error));
    SFIT_TRY(sfit_checkpoint_parts_list(net->plan->target.model, list, error));
    for (const sfit_stored_tensor *part = list->stored; part < list->stored + list->count; part++) {
        const sfit_stored_tensor *found = sfit_safetensors_find(checkpoint->file, part->name);
        if (!found || found->dtype != part->dtype ||
            !sfit_stored_shape_equal(&found->shape, &part->shape)) {
            return SFIT_FAIL(error, SFIT_INVALID, "%s has no fp32 tensor \"%s\" of shape %s",
                             checkpoint->path, part->name,
                             sfit_stored_shape_text(&part->shape).text);
        }
    }
    return SFIT_OK;
}

static sfit_status restore_counters(sfit_net *net, const sfit_checkpoint *checkpoint,
                                    sfit_error *error) {
    sfit_control control = {.updates = checkpoint->updates, .loss_scale = 1};
    if (net->plan->target.real == SFIT_F16) {
        control.loss_scale =
            checkpoint->loss_scale > 0 ? (float)checkpoint->loss_scale : SFIT_INITIAL_LOSS_SCALE;
        control.clean_steps = checkpoint->clean_steps;
    }
    net->training_steps = checkpoint->steps;
    net->pending_samples = 0;
    net->seed = (uint64_t)checkpoint->seed;
    return sfit_net_put(net, net->plan->step.control, 0, &control, sizeof control, error);
}

static sfit_status restore(sfit_net *net, const sfit_checkpoint *checkpoint,
                           const sfit_checkpoint_parts *list, sfit_error *error) {
    for (size_t at = 0; at < list->count; at++) {
        SFIT_TRY(sfit_net_fill_from(net, list->parts[at], checkpoint->file, list->stored[at].name,
                                    error));
    }
    return sfit_world_settle(net->world, restore_counters(net, checkpoint, error),
                             "restoring a checkpoint", error);
}

sfit_status sfit_net_restore(sfit_net *net, const sfit_checkpoint *checkpoint, sfit_error *error) {
    SFIT_TRY(sfit_net_require_idle(net, error));
    sfit_checkpoint_parts list = {0};
    sfit_status status = sfit_world_settle(net->world, find_parts(net, checkpoint, &list, error),
                                           "checking a checkpoint", error);
    if (status == SFIT_OK) {
        sfit_world_await_files(net->world, true);
        status = restore(net, checkpoint, &list, error);
        sfit_world_await_files(net->world, false);
        net->broken = status != SFIT_OK;
    }
    sfit_checkpoint_parts_free(&list);
    return status;
}
