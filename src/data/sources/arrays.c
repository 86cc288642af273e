/* A safetensors file of `inputs` and what goes with them, or a folder of such shards. A shard is
 * opened for each read, so that there may be more of them than a process has descriptors. */
#include "data/sources/source.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hooks.h"
#include "data/formats/image/image.h"

#define FILES_SNIFFED 8

typedef struct shard {
    int64_t first;
    uint64_t file_size;
    sfit_extent extent;
    sfit_column inputs, labels, targets, lengths;
    bool has_lengths;
} shard;

typedef struct arrays {
    sfit_names paths;
    shard *shards;
    size_t capacity;
} arrays;

static bool is_named_safetensors(const char *name) {
    return sfit_path_ends_with(name, ".safetensors");
}

static bool is_safetensors(const char *path) {
    uint8_t start[9];
    sfit_file_peek(path, start, sizeof start);
    return is_named_safetensors(path) || memcmp(start + 4, "\0\0\0\0{", 5) == 0;
}

/* Out of memory it may have them: a refusal is better than reading the folder as something else. */
static bool may_have_inputs(const sfit_hooks *hooks, const char *path) {
    sfit_safetensors *file = NULL;
    const sfit_status status = sfit_safetensors_open(hooks, path, &file, NULL);
    const bool found = status == SFIT_OK && sfit_safetensors_find(file, "inputs");
    sfit_safetensors_close(file);
    return found || status == SFIT_NO_MEMORY;
}

/* Weights or outputs that were saved among images must not turn their folder into one of shards,
 * and a folder of images must not have every file opened. */
static bool recognises(const sfit_place *place) {
    if (!place->is_folder) {
        return is_safetensors(place->path);
    }
    const sfit_names *files = &place->listing.files;
    bool any_named = false;
    bool any_image = false;
    for (size_t i = 0; i < files->count; i++) {
        const bool is_named = is_named_safetensors(sfit_name_at(files, i));
        sfit_path path;
        if ((!is_named && i >= FILES_SNIFFED) ||
            sfit_path_join(place->path, sfit_name_at(files, i), &path, NULL) != SFIT_OK) {
            continue;
        }
        if (may_have_inputs(place->hooks, path.text)) {
            return true;
        }
        any_named = any_named || is_named;
        any_image = any_image || sfit_is_image(path.text);
    }
    /* Shards that are all faulty are taken too, so that the fault is named. */
    return any_named && !any_image && place->listing.folders.count == 0;
}

static sfit_status refuse_without_inputs(const sfit_safetensors *file, const char *path,
                                         sfit_error *error) {
    const sfit_stored_tensor *first = sfit_safetensors_tensor(file, 0);
    return SFIT_FAIL(error, SFIT_INVALID,
                     "%s has no tensor \"inputs\" (its first is \"%s\"); a data file holds "
                     "\"inputs\", and \"labels\" or \"targets\"",
                     path, first ? first->name : "");
}

static sfit_status check_dtype(const sfit_stored_tensor *tensor, const char *path,
                               sfit_column *column, sfit_error *error) {
    *column = (sfit_column){tensor->dtype, tensor->offset};
    if (tensor->dtype == SFIT_DTYPE_OTHER) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s: \"%s\" has a dtype that cannot be read; use float32 or an integer",
                         path, tensor->name);
    }
    return SFIT_OK;
}

static sfit_status check_tensor(const sfit_stored_tensor *tensor, sfit_stored_shape wanted,
                                const char *path, sfit_column *column, sfit_error *error) {
    if (!sfit_stored_shape_equal(&tensor->shape, &wanted)) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s: \"%s\" has shape %s, but the model needs %s",
                         path, tensor->name, sfit_stored_shape_text(&tensor->shape).text,
                         sfit_stored_shape_text(&wanted).text);
    }
    return check_dtype(tensor, path, column, error);
}

static sfit_status find_inputs(const sfit_sample_spec *spec, const sfit_stored_tensor *inputs,
                               const char *path, shard *found, sfit_error *error) {
    const sfit_stored_shape *shape = &inputs->shape;
    found->extent = (sfit_extent){shape->rank ? shape->dims[0] : 1, SFIT_NO_AXIS};
    if (spec->is_sequence) {
        const bool has_time = shape->rank == sfit_frame_shape(spec->input).rank + 2;
        found->extent.steps = has_time && shape->dims[1] > 0 ? shape->dims[1] : spec->timesteps;
    }
    return check_tensor(inputs, sfit_shape_of_array(found->extent, spec->input), path,
                        &found->inputs, error);
}

/* A tensor that has one entry for each sample and no time axis, or NULL. */
static const sfit_stored_tensor *find_sample_list(const sfit_sample_spec *spec,
                                                  const sfit_safetensors *header) {
    const char *const names[] = {"labels", "lengths", "targets"};
    const int32_t ranks[] = {1, 1, 1 + sfit_frame_shape(spec->output).rank};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const sfit_stored_tensor *tensor = sfit_safetensors_find(header, names[i]);
        if (tensor && (tensor->shape.rank == 1 || tensor->shape.rank == ranks[i])) {
            return tensor;
        }
    }
    return NULL;
}

/* The frameworks put time first. A list of the samples settles which axis is theirs. Without one,
 * the first is taken for time if it alone has the model's timesteps, unless the user expects longer
 * sequences or the shard before has sequences of this length. */
static sfit_status check_axis_order(const sfit_source *source, const sfit_safetensors *header,
                                    sfit_extent extent, const char *path, sfit_error *error) {
    const sfit_sample_spec *spec = source->spec;
    const arrays *self = source->state;
    const sfit_stored_tensor *list = find_sample_list(spec, header);
    const bool is_expected =
        (spec->crop_time && extent.steps > spec->timesteps) ||
        (self->paths.count > 0 && self->shards[self->paths.count - 1].extent.steps == extent.steps);
    const bool looks_swapped =
        list ? list->shape.dims[0] == extent.steps : extent.rows == spec->timesteps && !is_expected;
    if (!looks_swapped || extent.rows == extent.steps) {
        return SFIT_OK;
    }
    const sfit_stored_shape stored = sfit_shape_of_array(extent, spec->input);
    const sfit_stored_shape swapped =
        sfit_shape_of_array((sfit_extent){extent.steps, extent.rows}, spec->input);
    return SFIT_FAIL(error, SFIT_INVALID,
                     "%s: the time and batch axes look swapped: \"inputs\" has shape %s, but with "
                     "%" PRId64 " %s it should be %s, samples first; save "
                     "inputs.transpose(0, 1).contiguous()%s",
                     path, sfit_stored_shape_text(&stored).text,
                     list ? extent.steps : spec->timesteps, list ? list->name : "timesteps",
                     sfit_stored_shape_text(&swapped).text,
                     list ? "" : ", or add \"lengths\" if the shape is right");
}

static sfit_stored_shape column_shape(const shard *found) {
    return (sfit_stored_shape){1, {found->extent.rows}};
}

static sfit_status find_lengths(const sfit_sample_spec *spec, const sfit_safetensors *header,
                                const sfit_file *file, shard *found, sfit_error *error) {
    const sfit_stored_tensor *lengths = sfit_safetensors_find(header, "lengths");
    const int64_t steps = found->extent.steps;
    if (!lengths) {
        return sfit_check_steps(spec, steps, file->path, error);
    }
    sfit_range range;
    SFIT_TRY(check_tensor(lengths, column_shape(found), file->path, &found->lengths, error));
    SFIT_TRY(sfit_column_range(file, found->lengths, (uint64_t)found->extent.rows, &range, error));
    if (!(range.least >= 1 && range.most <= (float)steps)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s: \"lengths\" must be whole numbers from 1 to %" PRId64
                         ", the steps that \"inputs\" has",
                         file->path, steps);
    }
    found->has_lengths = true;
    return sfit_check_steps(spec, sfit_min((int64_t)range.most, steps), file->path, error);
}

static sfit_status find_labels(sfit_source *source, const sfit_stored_tensor *labels,
                               const sfit_file *file, shard *found, sfit_error *error) {
    if (source->samples > 0 && source->labelled != (labels != NULL)) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s has %s\"labels\", unlike the shards before it",
                         file->path, labels ? "" : "no ");
    }
    source->labelled = labels != NULL;
    if (!labels) {
        return SFIT_OK;
    }
    SFIT_TRY(check_tensor(labels, column_shape(found), file->path, &found->labels, error));
    return sfit_source_scan_labels(source, file, found->labels, (uint64_t)found->extent.rows,
                                   error);
}

static sfit_status find_labels_or_targets(sfit_source *source, const sfit_safetensors *header,
                                          const sfit_file *file, shard *found, sfit_error *error) {
    const sfit_stored_tensor *labels = sfit_safetensors_find(header, "labels");
    const sfit_stored_tensor *targets = sfit_safetensors_find(header, "targets");
    if (labels && targets) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has both \"labels\" and \"targets\"; keep the one that the loss "
                         "is to use",
                         file->path);
    }
    SFIT_TRY(find_labels(source, labels, file, found, error));
    sfit_target_form form = SFIT_NO_TARGETS;
    if (targets) {
        SFIT_TRY(sfit_match_targets(source->spec, &targets->shape, found->extent, file->path, &form,
                                    error));
        SFIT_TRY(check_dtype(targets, file->path, &found->targets, error));
    }
    return sfit_source_note_targets(source, form, source->samples == 0, file->path, error);
}

static sfit_status keep_shard(sfit_source *source, const shard *found, const char *path,
                              sfit_error *error) {
    arrays *self = source->state;
    shard *shards = sfit_make_room(source->spec->hooks, self->shards, &self->capacity,
                                   self->paths.count + 1, sizeof *shards);
    if (!shards) {
        return SFIT_FAIL_MEMORY(error);
    }
    self->shards = shards;
    shards[self->paths.count] = *found;
    SFIT_TRY(sfit_names_add(source->spec->hooks, &self->paths, path, error));
    source->bytes = self->capacity * sizeof *shards + sfit_names_bytes(&self->paths);
    return SFIT_OK;
}

static sfit_status add_opened_shard(sfit_source *source, const sfit_safetensors *header,
                                    sfit_error *error) {
    const sfit_file *file = sfit_safetensors_file(header);
    const sfit_stored_tensor *inputs = sfit_safetensors_find(header, "inputs");
    if (!inputs) {
        return refuse_without_inputs(header, file->path, error);
    }
    shard found = {.first = source->samples, .file_size = file->size};
    SFIT_TRY(find_inputs(source->spec, inputs, file->path, &found, error));
    if (found.extent.rows == 0) {
        return SFIT_OK;
    }
    SFIT_TRY(sfit_source_check_room(source, found.extent.rows, file->path, error));
    if (source->spec->is_sequence) {
        SFIT_TRY(check_axis_order(source, header, found.extent, file->path, error));
        SFIT_TRY(find_lengths(source->spec, header, file, &found, error));
    }
    if (source->spec->wants_labels) {
        SFIT_TRY(find_labels_or_targets(source, header, file, &found, error));
    }
    source->samples += found.extent.rows;
    return keep_shard(source, &found, file->path, error);
}

static sfit_status add_shard(sfit_source *source, const char *path, sfit_error *error) {
    sfit_safetensors *header = NULL;
    SFIT_TRY(sfit_safetensors_open(source->spec->hooks, path, &header, error));
    const sfit_status status = add_opened_shard(source, header, error);
    sfit_safetensors_close(header);
    return status;
}

static sfit_status open_arrays(sfit_source *source, sfit_place *place, sfit_error *error) {
    if (!place->is_folder) {
        return add_shard(source, place->path, error);
    }
    for (size_t i = 0; i < place->listing.files.count; i++) {
        sfit_path path;
        SFIT_TRY(sfit_path_join(place->path, sfit_name_at(&place->listing.files, i), &path, error));
        if (is_safetensors(path.text) && !sfit_path_ends_with(path.text, SFIT_PARTIAL_ENDING)) {
            SFIT_TRY(add_shard(source, path.text, error));
        }
    }
    return SFIT_OK;
}

static const shard *shard_of(const arrays *self, int64_t index, const char **path) {
    const shard *found = sfit_group_of(self->shards, self->paths.count, sizeof *found, index);
    *path = sfit_name_at(&self->paths, (size_t)(found - self->shards));
    return found;
}

static sfit_status read_stretch(const sfit_file *file, sfit_column array, sfit_stretch stretch,
                                float *values, sfit_error *error) {
    return sfit_stored_read(file, array.dtype, array.offset, stretch.first, stretch.count, values,
                            error);
}

static sfit_status read_length(const sfit_sample_spec *spec, const shard *from,
                               const sfit_file *file, int64_t row, int32_t *length,
                               sfit_error *error) {
    *length = (int32_t)sfit_min(from->extent.steps, spec->timesteps);
    if (!from->has_lengths) {
        return SFIT_OK;
    }
    float stored = 0;
    SFIT_TRY(read_stretch(file, from->lengths, (sfit_stretch){(uint64_t)row, 1}, &stored, error));
    if (!(stored >= 1)) {
        return sfit_fail_changed(file->path, error);
    }
    *length = (int32_t)fmin(stored, *length);
    return SFIT_OK;
}

static sfit_status read_row(const sfit_source *source, const shard *from, const sfit_file *file,
                            int64_t row, sfit_sample *sample, sfit_error *error) {
    const sfit_sample_spec *spec = source->spec;
    if (file->size != from->file_size) {
        return sfit_fail_changed(file->path, error);
    }
    if (spec->is_sequence) {
        SFIT_TRY(read_length(spec, from, file, row, &sample->length, error));
    }
    const sfit_stretch inputs = sfit_input_stretch(spec, from->extent, row, sample->length);
    SFIT_TRY(read_stretch(file, from->inputs, inputs, sample->values, error));
    sfit_source_scale(source, from->inputs.dtype, sample->values, inputs.count);
    if (source->targets != SFIT_NO_TARGETS) {
        const sfit_stretch targets =
            sfit_target_stretch(spec, source->targets, from->extent, row, sample->length);
        return read_stretch(file, from->targets, targets, sample->targets, error);
    }
    return sfit_source_read_labels(source, file, from->labels, (sfit_stretch){(uint64_t)row, 1},
                                   &sample->label, error);
}

static sfit_status read_arrays(const sfit_source *source, int64_t index, sfit_sample *sample,
                               sfit_error *error) {
    const char *path = NULL;
    const shard *from = shard_of(source->state, index, &path);
    sfit_file file;
    SFIT_TRY(sfit_file_open(path, &file, error));
    const sfit_status status = read_row(source, from, &file, index - from->first, sample, error);
    sfit_file_close(&file);
    return status;
}

static sfit_status label_arrays(const sfit_source *source, int32_t *labels, sfit_error *error) {
    const arrays *self = source->state;
    sfit_status status = SFIT_OK;
    for (size_t i = 0; status == SFIT_OK && i < self->paths.count; i++) {
        const shard *from = &self->shards[i];
        const sfit_stretch rows = {0, (uint64_t)from->extent.rows};
        sfit_file file;
        SFIT_TRY(sfit_file_open(sfit_name_at(&self->paths, i), &file, error));
        status =
            sfit_source_read_labels(source, &file, from->labels, rows, labels + from->first, error);
        sfit_file_close(&file);
    }
    return status;
}

static int64_t locate_arrays(const sfit_source *source, int64_t index, sfit_path *path) {
    const char *name = NULL;
    const shard *from = shard_of(source->state, index, &name);
    (void)sfit_path_join(NULL, name, path, NULL);
    return index - from->first;
}

static sfit_status digest_column(const sfit_file *file, const shard *from, sfit_column column,
                                 uint32_t *crc, sfit_error *error) {
    return sfit_file_crc(file, column.offset,
                         (uint64_t)from->extent.rows * sfit_dtype_size(column.dtype), crc, error);
}

static sfit_status digest_arrays(const sfit_source *source, uint32_t *crc, sfit_error *error) {
    const arrays *self = source->state;
    const size_t count = self->paths.count;
    sfit_status status = SFIT_OK;
    for (size_t i = 0; status == SFIT_OK && i < count; i++) {
        const shard *from = &self->shards[i];
        sfit_file file;
        SFIT_TRY(sfit_file_open(sfit_name_at(&self->paths, i), &file, error));
        status = sfit_file_sampled_crc(&file, SFIT_DIGEST_BLOCKS / count + 2, crc, error);
        if (status == SFIT_OK && source->labelled) {
            status = digest_column(&file, from, from->labels, crc, error);
        }
        if (status == SFIT_OK && from->has_lengths) {
            status = digest_column(&file, from, from->lengths, crc, error);
        }
        sfit_file_close(&file);
    }
    return status;
}

static void close_arrays(sfit_source *source) {
    arrays *self = source->state;
    sfit_names_free(&self->paths);
    sfit_release(self->shards);
}

const sfit_source_kind sfit_array_source = {
    .name = "safetensors",
    .state_size = sizeof(arrays),
    .recognises = recognises,
    .open = open_arrays,
    .read = read_arrays,
    .labels = label_arrays,
    .locate = locate_arrays,
    .digest = digest_arrays,
    .close = close_arrays,
};
