/* A shard is opened for each read, so that there may be more of them than a process has
 * descriptors. */
#include "data/sources/arrays.h"

#include <inttypes.h>
#include <math.h>

#include "base/error.h"

typedef struct sfit_array_shard {
    int64_t first;
    uint64_t stamp;
    sfit_arrangement stored;
    sfit_column inputs, labels, targets, lengths;
    bool has_lengths;
} shard;

/* The file that an array of this shard lies in, under the shard's name. */
static sfit_file holder_of(const sfit_source *source, const sfit_file *file, sfit_column array) {
    sfit_file holder = array.is_unpacked ? ((const sfit_shards *)source->state)->scratch : *file;
    holder.path = file->path;
    return holder;
}

/* ---- Checking a shard ---------------------------------------------------------------------- */

static sfit_status check_dtype(const sfit_array *array, const char *path, sfit_column *column,
                               sfit_error *error) {
    *column = array->column;
    if (column->dtype == SFIT_DTYPE_OTHER) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s: \"%s\" has a dtype that cannot be read; use float32 or an integer",
                         path, array->name);
    }
    return SFIT_OK;
}

/* Of an array with one number for each sample. */
static sfit_status check_list(const sfit_array *array, const shard *found, const char *path,
                              sfit_column *column, sfit_error *error) {
    const sfit_stored_shape wanted = {1, {found->stored.extent.rows}};
    if (!sfit_stored_shapes_agree(&array->shape, &wanted)) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s: \"%s\" has shape %s, but the model needs %s",
                         path, array->name, sfit_stored_shape_text(&array->shape).text,
                         sfit_stored_shape_text(&wanted).text);
    }
    return check_dtype(array, path, column, error);
}

/* An array that has one entry for each sample and no time axis, or NULL. */
static const sfit_array *find_sample_list(const sfit_sample_spec *spec,
                                          const sfit_shard_arrays *arrays) {
    const sfit_array *const lists[] = {&arrays->labels, &arrays->lengths, &arrays->targets};
    const int32_t ranks[] = {1, 1, 1 + sfit_frame_shape(spec->output).rank};
    for (size_t i = 0; i < sizeof ranks / sizeof *ranks; i++) {
        const int32_t rank = lists[i]->shape.rank;
        const bool is_column = rank == 2 && ranks[i] == 1 && lists[i]->shape.dims[1] == 1;
        if (lists[i]->name && (rank == 1 || rank == ranks[i] || is_column)) {
            return lists[i];
        }
    }
    return NULL;
}

/* The frameworks put time first. A list of the samples settles which axis is theirs. Without one,
 * the first is taken for time if it alone has the model's timesteps, unless the user expects longer
 * sequences or the shard before has sequences of this length. */
static sfit_status check_axis_order(const sfit_source *source, const sfit_shard_arrays *arrays,
                                    sfit_extent extent, sfit_error *error) {
    const sfit_sample_spec *spec = source->spec;
    const sfit_shards *self = source->state;
    const sfit_array *list = find_sample_list(spec, arrays);
    const bool is_expected =
        (spec->crop_time && extent.steps > spec->timesteps) ||
        (self->paths.count > 0 &&
         self->shards[self->paths.count - 1].stored.extent.steps == extent.steps);
    const bool looks_swapped =
        list ? list->shape.dims[0] == extent.steps : extent.rows == spec->timesteps && !is_expected;
    if (!looks_swapped || extent.rows == extent.steps) {
        return SFIT_OK;
    }
    const sfit_stored_shape swapped =
        sfit_shape_of_array((sfit_extent){extent.steps, extent.rows}, spec->input);
    return SFIT_FAIL(error, SFIT_INVALID,
                     "%s: the time and batch axes look swapped: \"%s\" has shape %s, but with "
                     "%" PRId64 " %s it should be %s, samples first; save "
                     "inputs.transpose(0, 1).contiguous()%s",
                     arrays->file->path, arrays->inputs.name,
                     sfit_stored_shape_text(&arrays->inputs.shape).text,
                     list ? extent.steps : spec->timesteps, list ? list->name : "timesteps",
                     sfit_stored_shape_text(&swapped).text,
                     list ? "" : ", or add \"lengths\" if the shape is right");
}

static sfit_status find_lengths(const sfit_source *source, const sfit_shard_arrays *arrays,
                                shard *found, sfit_error *error) {
    const char *path = arrays->file->path;
    const sfit_extent extent = found->stored.extent;
    if (!arrays->lengths.name) {
        return sfit_check_steps(source->spec, extent.steps, path, error);
    }
    sfit_value_range range;
    SFIT_TRY(check_list(&arrays->lengths, found, path, &found->lengths, error));
    const sfit_file holder = holder_of(source, arrays->file, found->lengths);
    SFIT_TRY(sfit_column_range(&holder, found->lengths, (uint64_t)extent.rows, &range, error));
    if (!(range.least >= 1 && range.most <= (float)extent.steps)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s: \"%s\" must be whole numbers from 1 to %" PRId64
                         ", the steps that \"%s\" has",
                         path, arrays->lengths.name, extent.steps, arrays->inputs.name);
    }
    found->has_lengths = true;
    return sfit_check_steps(source->spec, sfit_min((int64_t)range.most, extent.steps), path, error);
}

static sfit_status find_labels(sfit_source *source, const sfit_shard_arrays *arrays, shard *found,
                               sfit_error *error) {
    const bool has_labels = arrays->labels.name != NULL;
    if (source->samples > 0 && source->labelled != has_labels) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s has %s\"labels\", unlike the shards before it",
                         arrays->file->path, has_labels ? "" : "no ");
    }
    source->labelled = has_labels;
    if (!has_labels) {
        return SFIT_OK;
    }
    SFIT_TRY(check_list(&arrays->labels, found, arrays->file->path, &found->labels, error));
    const sfit_file holder = holder_of(source, arrays->file, found->labels);
    return sfit_source_scan_labels(source, &holder, found->labels,
                                   (uint64_t)found->stored.extent.rows, error);
}

static sfit_status find_labels_or_targets(sfit_source *source, const sfit_shard_arrays *arrays,
                                          shard *found, sfit_error *error) {
    const char *path = arrays->file->path;
    const sfit_array *targets = &arrays->targets;
    if (arrays->labels.name && targets->name) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has both \"labels\" and \"targets\"; keep the one that the loss "
                         "is to use",
                         path);
    }
    SFIT_TRY(find_labels(source, arrays, found, error));
    sfit_target_form form = SFIT_NO_TARGETS;
    if (targets->name) {
        SFIT_TRY(sfit_match_targets(source->spec, &targets->shape, found->stored.extent, path,
                                    targets->name, &form, error));
        SFIT_TRY(check_dtype(targets, path, &found->targets, error));
    }
    return sfit_source_note_targets(source, form, source->samples == 0, path, error);
}

static sfit_status keep_shard(sfit_source *source, const shard *found, const char *path,
                              sfit_error *error) {
    sfit_shards *self = source->state;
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

sfit_status sfit_shards_add(sfit_source *source, const sfit_shard_arrays *arrays,
                            sfit_error *error) {
    const sfit_sample_spec *spec = source->spec;
    const sfit_array *inputs = &arrays->inputs;
    const char *path = arrays->file->path;
    shard found = {.first = source->samples, .stamp = arrays->file->stamp};
    if (!sfit_arrange(spec, &inputs->shape, true, &found.stored)) {
        return sfit_refuse_shape(spec, &inputs->shape, true, path, inputs->name, error);
    }
    SFIT_TRY(check_dtype(inputs, path, &found.inputs, error));
    if (found.stored.extent.rows == 0) {
        return SFIT_OK;
    }
    SFIT_TRY(sfit_source_check_room(source, found.stored.extent.rows, path, error));
    if (spec->is_sequence) {
        SFIT_TRY(check_axis_order(source, arrays, found.stored.extent, error));
        SFIT_TRY(find_lengths(source, arrays, &found, error));
    }
    if (spec->wants_labels) {
        SFIT_TRY(find_labels_or_targets(source, arrays, &found, error));
    }
    sfit_source_note_inputs(source, found.inputs.dtype, &found.stored);
    source->samples += found.stored.extent.rows;
    return keep_shard(source, &found, path, error);
}

sfit_status sfit_shards_open(sfit_source *source, const sfit_place *place,
                             sfit_status (*add)(sfit_source *source, const sfit_place *place,
                                                const char *path, sfit_error *error),
                             sfit_error *error) {
    if (!place->is_folder) {
        return add(source, place, place->path, error);
    }
    for (size_t i = 0; i < place->listing.files.count; i++) {
        sfit_path path;
        SFIT_TRY(sfit_path_join(place->path, sfit_name_at(&place->listing.files, i), &path, error));
        if (source->kind->is_shard(path.text)) {
            SFIT_TRY(add(source, place, path.text, error));
        }
    }
    return SFIT_OK;
}

/* ---- Reading ------------------------------------------------------------------------------- */

static const shard *shard_of(const sfit_shards *self, int64_t index, const char **path) {
    const shard *found = sfit_run_holding(self->shards, self->paths.count, sizeof *found, index);
    *path = sfit_name_at(&self->paths, (size_t)(found - self->shards));
    return found;
}

/* A shard that is open. */
typedef struct reading {
    const sfit_source *source;
    const shard *from;
    sfit_file file;
} reading;

/* The file must be closed even if this fails. */
static sfit_status open_shard_of(const sfit_source *source, int64_t index, reading *self,
                                 sfit_error *error) {
    const char *path = NULL;
    *self = (reading){source, shard_of(source->state, index, &path), SFIT_NO_FILE};
    SFIT_TRY(sfit_file_open(path, &self->file, error));
    return self->file.stamp == self->from->stamp ? SFIT_OK : sfit_fail_changed(path, error);
}

static sfit_status read_stretch(const reading *self, sfit_column array, sfit_stretch stretch,
                                float *values, sfit_error *error) {
    const sfit_file holder = holder_of(self->source, &self->file, array);
    return sfit_stored_read(&holder, array.dtype, array.offset, stretch.first, stretch.count,
                            values, error);
}

static sfit_status read_labels(const reading *self, sfit_stretch rows, int32_t *labels,
                               sfit_error *error) {
    const sfit_file holder = holder_of(self->source, &self->file, self->from->labels);
    return sfit_source_read_labels(self->source, &holder, self->from->labels, rows, labels, error);
}

static sfit_status read_length(const reading *self, int64_t row, int32_t *length,
                               sfit_error *error) {
    const shard *from = self->from;
    *length = (int32_t)sfit_min(from->stored.extent.steps, self->source->spec->timesteps);
    if (!from->has_lengths) {
        return SFIT_OK;
    }
    float stored = 0;
    SFIT_TRY(read_stretch(self, from->lengths, (sfit_stretch){(uint64_t)row, 1}, &stored, error));
    if (!(stored >= 1)) {
        return sfit_fail_changed(self->file.path, error);
    }
    *length = (int32_t)fmin(stored, *length);
    return SFIT_OK;
}

static sfit_status read_inputs(const reading *self, int64_t row, sfit_sample *sample,
                               sfit_error *error) {
    const sfit_sample_spec *spec = self->source->spec;
    const shard *from = self->from;
    sfit_stretch left = sfit_stored_stretch(spec, &from->stored, row, sample->length);
    if (sfit_is_plain(spec, &from->stored)) {
        return read_stretch(self, from->inputs, left, sample->values, error);
    }
    sfit_placer placer = sfit_placer_for(spec, &from->stored, row, sample->length, sample->values);
    SFIT_TRY(sfit_placer_begin(&placer, sample->workspace, error));
    float piece[SFIT_PLACER_PIECE];
    while (left.count > 0) {
        const size_t count = left.count < SFIT_PLACER_PIECE ? left.count : SFIT_PLACER_PIECE;
        SFIT_TRY(read_stretch(self, from->inputs, (sfit_stretch){left.first, count}, piece, error));
        sfit_placer_add(&placer, piece, count);
        left = (sfit_stretch){left.first + count, left.count - count};
    }
    return SFIT_OK;
}

static sfit_status read_row(const reading *self, int64_t row, sfit_sample *sample,
                            sfit_error *error) {
    const sfit_source *source = self->source;
    const sfit_sample_spec *spec = source->spec;
    const shard *from = self->from;
    if (spec->is_sequence) {
        SFIT_TRY(read_length(self, row, &sample->length, error));
    }
    SFIT_TRY(read_inputs(self, row, sample, error));
    sfit_source_scale(source, from->inputs.dtype, sample->values, sfit_filled(spec, sample));
    if (source->targets != SFIT_NO_TARGETS) {
        const sfit_stretch targets =
            sfit_target_stretch(spec, source->targets, from->stored.extent, row, sample->length);
        return read_stretch(self, from->targets, targets, sample->targets, error);
    }
    return read_labels(self, (sfit_stretch){(uint64_t)row, 1}, &sample->label, error);
}

sfit_status sfit_shards_read(const sfit_source *source, int64_t index, sfit_sample *sample,
                             sfit_error *error) {
    reading self;
    sfit_status status = open_shard_of(source, index, &self, error);
    if (status == SFIT_OK) {
        status = read_row(&self, index - self.from->first, sample, error);
    }
    sfit_file_close(&self.file);
    return status;
}

sfit_status sfit_shards_labels(const sfit_source *source, sfit_stretch samples, int32_t *labels,
                               sfit_error *error) {
    sfit_status status = SFIT_OK;
    for (int64_t done = 0; status == SFIT_OK && done < (int64_t)samples.count;) {
        reading self;
        const int64_t index = (int64_t)samples.first + done;
        status = open_shard_of(source, index, &self, error);
        const int64_t row = index - self.from->first;
        const int64_t count =
            sfit_min((int64_t)samples.count - done, self.from->stored.extent.rows - row);
        if (status == SFIT_OK) {
            status = read_labels(&self, (sfit_stretch){(uint64_t)row, (uint64_t)count},
                                 labels + done, error);
        }
        sfit_file_close(&self.file);
        done += count;
    }
    return status;
}

int64_t sfit_shards_locate(const sfit_source *source, int64_t index, sfit_path *path) {
    const char *name = NULL;
    const shard *from = shard_of(source->state, index, &name);
    (void)sfit_path_join(NULL, name, path, NULL);
    return index - from->first;
}

static sfit_status digest_column(const sfit_source *source, const sfit_file *file,
                                 const shard *from, sfit_column column, uint32_t *crc,
                                 sfit_error *error) {
    const sfit_file holder = holder_of(source, file, column);
    const uint64_t bytes = (uint64_t)from->stored.extent.rows * sfit_dtype_size(column.dtype);
    return sfit_file_crc(&holder, column.offset, bytes, crc, error);
}

sfit_status sfit_shards_digest(const sfit_source *source, uint32_t *crc, sfit_error *error) {
    const sfit_shards *self = source->state;
    const size_t count = self->paths.count;
    sfit_status status = SFIT_OK;
    for (size_t i = 0; status == SFIT_OK && i < count; i++) {
        const shard *from = &self->shards[i];
        sfit_file file;
        SFIT_TRY(sfit_file_open(sfit_name_at(&self->paths, i), &file, error));
        status = sfit_file_sampled_crc(&file, SFIT_DIGEST_BLOCKS / count + 2, crc, error);
        if (status == SFIT_OK && source->labelled) {
            status = digest_column(source, &file, from, from->labels, crc, error);
        }
        if (status == SFIT_OK && from->has_lengths) {
            status = digest_column(source, &file, from, from->lengths, crc, error);
        }
        sfit_file_close(&file);
    }
    return status;
}

void sfit_shards_close(sfit_source *source) {
    sfit_shards *self = source->state;
    sfit_names_free(&self->paths);
    sfit_release(self->shards);
    if (self->scratch.path) {
        sfit_file_close(&self->scratch);
    }
}
