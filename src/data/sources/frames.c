/* NumPy files of `frames`, and perhaps `targets`. A file is one sample, except that a model of
 * single frames takes each frame of an unlabelled clip as one. Every header is read at the start,
 * so that a file that does not suit the model stops a run before it begins. */
#include <stdlib.h>

#include "base/error.h"
#include "base/hooks.h"
#include "data/formats/npy.h"
#include "data/sources/tree.h"

#define CLIPS_DIGESTED 16

static sfit_status open_frames_in(const sfit_file *file, sfit_workspace *workspace, sfit_npy *array,
                                  sfit_error *error) {
    SFIT_TRY(sfit_npy_open(file, "frames", true, workspace, array, error));
    const sfit_stored_shape *shape = &array->header.shape;
    return shape->rank > 0 && shape->dims[0] == 0
               ? SFIT_FAIL(error, SFIT_INVALID, "the array has no frames")
               : SFIT_OK;
}

/* ---- Whether a file suits the model -------------------------------------------------------- */

static sfit_status check_dtype(const sfit_npy_header *header, const char *key, const char *path,
                               sfit_error *error) {
    if (header->dtype == SFIT_DTYPE_OTHER) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s: \"%s\" holds objects, records, text or another dtype that cannot be "
                         "read; save an array of floats or integers",
                         path, key);
    }
    return SFIT_OK;
}

static const char *advice_on(const sfit_stored_shape *found, const sfit_stored_shape *wanted) {
    if (sfit_stored_shape_equal(found, wanted)) {
        return "; for a model that takes them in turn, set its input's \"encoding\" to "
               "\"sequence\"";
    }
    const int32_t rank = wanted->rank;
    const bool is_channel_last = found->rank == rank && rank >= 3 &&
                                 found->dims[rank - 1] == wanted->dims[rank - 3] &&
                                 found->dims[rank - 3] == wanted->dims[rank - 2];
    return is_channel_last ? "; put the channels before the height and width" : "";
}

static sfit_status refuse_shape(const sfit_sample_spec *spec, const sfit_stored_shape *found,
                                const char *path, sfit_error *error) {
    const sfit_stored_shape frame =
        sfit_shape_of_array((sfit_extent){SFIT_NO_AXIS, SFIT_NO_AXIS}, spec->input);
    const sfit_stored_shape sequence =
        sfit_shape_of_array((sfit_extent){SFIT_NO_AXIS, spec->timesteps}, spec->input);
    const sfit_stored_shape clip =
        sfit_shape_of_array((sfit_extent){SFIT_NO_AXIS, found->dims[0]}, spec->input);
    return SFIT_FAIL(
        error, SFIT_INVALID, "%s: \"frames\" has shape %s, but the model needs %s%s%s", path,
        sfit_stored_shape_text(found).text,
        sfit_stored_shape_text(spec->is_sequence ? &sequence : &frame).text,
        spec->is_sequence ? ", time first" : "",
        advice_on(found, spec->is_sequence || found->rank > frame.rank ? &clip : &frame));
}

/* A classifier that is given clips has most likely been given the wrong encoding. */
static bool takes_clips(const sfit_source *source) {
    const sfit_tree *tree = source->state;
    const sfit_sample_spec *spec = source->spec;
    return !spec->is_sequence && !(tree->has_classes && spec->takes_labels && spec->output.flat);
}

static sfit_status check_frames(const sfit_source *source, const sfit_npy_header *frames,
                                const char *path, sfit_extent *extent, sfit_error *error) {
    const sfit_sample_spec *spec = source->spec;
    if (!frames->exists) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has no key \"frames\"; save it with np.savez(path, frames=...), or "
                         "for SpikingJelly's data give a folder frames_number_* or duration_*, "
                         "not events_np",
                         path);
    }
    SFIT_TRY(check_dtype(frames, "frames", path, error));
    const sfit_stored_shape *shape = &frames->shape;
    const bool is_clip = takes_clips(source) && shape->rank > sfit_frame_shape(spec->input).rank;
    *extent = (sfit_extent){is_clip ? shape->dims[0] : SFIT_NO_AXIS,
                            spec->is_sequence ? shape->dims[0] : SFIT_NO_AXIS};
    const sfit_stored_shape wanted = sfit_shape_of_array(*extent, spec->input);
    if (!sfit_stored_shape_equal(shape, &wanted)) {
        return refuse_shape(spec, shape, path, error);
    }
    return spec->is_sequence ? sfit_check_steps(spec, extent->steps, path, error) : SFIT_OK;
}

static sfit_status check_targets(const sfit_source *source, const sfit_npy_header *targets,
                                 sfit_extent extent, const char *path, sfit_target_form *form,
                                 sfit_error *error) {
    *form = SFIT_NO_TARGETS;
    if (!targets->exists) {
        return SFIT_OK;
    }
    SFIT_TRY(check_dtype(targets, "targets", path, error));
    return sfit_match_targets(source->spec, &targets->shape, extent, path, form, error);
}

/* ---- Opening ------------------------------------------------------------------------------- */

typedef struct survey {
    sfit_source *source;
    int64_t decodable; /* of the files so far */
    sfit_workspace workspace;
    sfit_npy array;
    sfit_npy_header frames, targets;
} survey;

static sfit_status read_headers(survey *self, const sfit_file *file, sfit_error *error) {
    self->frames = self->targets = (sfit_npy_header){0};
    SFIT_TRY(open_frames_in(file, &self->workspace, &self->array, error));
    self->frames = self->array.header;
    if (self->source->spec->wants_labels) {
        SFIT_TRY(sfit_npy_open(file, "targets", false, &self->workspace, &self->array, error));
        self->targets = self->array.header;
    }
    return SFIT_OK;
}

static sfit_status note_targets(survey *self, sfit_extent extent, const char *path,
                                sfit_error *error) {
    sfit_source *source = self->source;
    sfit_target_form form = SFIT_NO_TARGETS;
    if (!source->labelled) {
        SFIT_TRY(check_targets(source, &self->targets, extent, path, &form, error));
        return sfit_source_note_targets(source, form, self->decodable == 0, path, error);
    }
    /* Those that the model could not use may well be the class over again. */
    if (check_targets(source, &self->targets, extent, path, &form, NULL) == SFIT_OK &&
        form != SFIT_NO_TARGETS) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has \"targets\" and is in a class folder; move the files into one "
                         "folder to train on the targets, or leave that key out",
                         path);
    }
    return SFIT_OK;
}

/* A file that cannot be decoded counts as one sample, which the loader will skip and report. */
static sfit_status survey_file(survey *self, const char *path, int64_t *samples,
                               sfit_error *error) {
    *samples = 1;
    sfit_file file;
    SFIT_TRY(sfit_file_open(path, &file, error));
    const sfit_status status = read_headers(self, &file, error);
    sfit_file_close(&file);
    SFIT_TRY(status == SFIT_INVALID ? SFIT_OK : status);
    sfit_extent extent = {0};
    if (status == SFIT_OK || self->frames.exists) {
        SFIT_TRY(check_frames(self->source, &self->frames, path, &extent, error));
    }
    if (status != SFIT_OK) {
        return SFIT_OK;
    }
    SFIT_TRY(note_targets(self, extent, path, error));
    *samples = extent.rows == SFIT_NO_AXIS ? 1 : extent.rows;
    self->decodable++;
    return SFIT_OK;
}

static sfit_status survey_files(survey *self, sfit_error *error) {
    sfit_source *source = self->source;
    const sfit_tree *tree = source->state;
    source->samples = 0;
    for (int64_t file = 0; file < tree->files; file++) {
        sfit_path path;
        int32_t label = 0;
        int64_t samples = 0;
        SFIT_TRY(sfit_tree_find(tree, file, &path, &label, error));
        SFIT_TRY(survey_file(self, path.text, &samples, error));
        if (tree->firsts) {
            tree->firsts[file] = source->samples;
        }
        SFIT_TRY(sfit_source_check_room(source, samples, path.text, error));
        source->samples += samples;
    }
    return SFIT_OK;
}

static sfit_status open_frames(sfit_source *source, sfit_place *place, sfit_error *error) {
    (void)place;
    sfit_tree *tree = source->state;
    if (!source->spec->output.flat) { /* no classifier, so its folders are only folders */
        source->labelled = false;
        source->label_count = 0;
        sfit_names_free(&source->class_names);
    }
    if (takes_clips(source)) {
        tree->firsts =
            sfit_allocate(source->spec->hooks, (size_t)tree->files, sizeof *tree->firsts);
        source->bytes += (uint64_t)tree->files * sizeof *tree->firsts;
        if (!tree->firsts) {
            return SFIT_FAIL_MEMORY(error);
        }
    }
    survey self = {
        .source = source,
        .workspace = {.memory = sfit_allocate(source->spec->hooks, 1, SFIT_ZIP_WORKSPACE),
                      .size = SFIT_ZIP_WORKSPACE}};
    const sfit_status status =
        self.workspace.memory ? survey_files(&self, error) : SFIT_FAIL_MEMORY(error);
    sfit_release(self.workspace.memory);
    return status;
}

/* ---- Reading ------------------------------------------------------------------------------- */

/* Returns the sample's file. `row` is -1 if the file holds no other sample. */
static int64_t file_of(const sfit_source *source, int64_t index, int64_t *row) {
    const sfit_tree *tree = source->state;
    *row = -1;
    if (!tree->firsts) {
        return index;
    }
    const int64_t *first = sfit_group_of(tree->firsts, (size_t)tree->files, sizeof *first, index);
    const int64_t file = first - tree->firsts;
    if ((file + 1 < tree->files ? first[1] : source->samples) - *first > 1) {
        *row = index - *first;
    }
    return file;
}

/* Testing the checksum of a whole clip for each of its frames would take too long. */
static sfit_status read_stretch(sfit_npy *array, sfit_stretch stretch, sfit_extent extent,
                                float *values, sfit_error *error) {
    SFIT_TRY(sfit_npy_read(array, stretch.first, stretch.count, values, error));
    return extent.rows > 1 ? SFIT_OK : sfit_npy_verify(array, error);
}

static sfit_status read_file(const sfit_source *source, const sfit_file *file, int64_t row,
                             sfit_sample *sample, sfit_error *error) {
    const sfit_sample_spec *spec = source->spec;
    sfit_npy array;
    sfit_extent extent;
    SFIT_TRY(open_frames_in(file, sample->workspace, &array, error));
    if (!array.header.exists) { /* the survey let it pass only because it is damaged */
        return SFIT_FAIL(error, SFIT_INVALID, "it is damaged, and has no key \"frames\"");
    }
    if (check_frames(source, &array.header, file->path, &extent, NULL) != SFIT_OK ||
        row >= sfit_max(extent.rows, 1)) {
        return sfit_fail_changed(file->path, error);
    }
    sample->length = spec->is_sequence ? (int32_t)sfit_min(extent.steps, spec->timesteps) : 1;
    const sfit_stretch inputs = sfit_input_stretch(spec, extent, row, sample->length);
    SFIT_TRY(read_stretch(&array, inputs, extent, sample->values, error));
    sfit_source_scale(source, array.header.dtype, sample->values, inputs.count);
    if (source->targets == SFIT_NO_TARGETS) {
        return SFIT_OK;
    }
    sfit_target_form form = SFIT_NO_TARGETS;
    SFIT_TRY(sfit_npy_open(file, "targets", false, sample->workspace, &array, error));
    if (check_targets(source, &array.header, extent, file->path, &form, NULL) != SFIT_OK ||
        form != source->targets) {
        return sfit_fail_changed(file->path, error);
    }
    return read_stretch(&array, sfit_target_stretch(spec, form, extent, row, sample->length),
                        extent, sample->targets, error);
}

static sfit_status read_frames(const sfit_source *source, int64_t index, sfit_sample *sample,
                               sfit_error *error) {
    sfit_path path;
    sfit_file file;
    int64_t row = 0;
    SFIT_TRY(
        sfit_tree_find(source->state, file_of(source, index, &row), &path, &sample->label, error));
    SFIT_TRY(sfit_file_open(path.text, &file, error));
    const sfit_status status = read_file(source, &file, sfit_max(row, 0), sample, error);
    sfit_file_close(&file);
    return status;
}

static int64_t locate_frames(const sfit_source *source, int64_t index, sfit_path *path) {
    int32_t label = 0;
    int64_t row = 0;
    (void)sfit_tree_find(source->state, file_of(source, index, &row), path, &label, NULL);
    return row;
}

static sfit_status digest_frames(const sfit_source *source, uint32_t *crc, sfit_error *error) {
    const sfit_tree *tree = source->state;
    sfit_status status = sfit_tree_digest(source, crc, error);
    const int64_t clips = source->samples > tree->files ? sfit_min(tree->files, CLIPS_DIGESTED) : 0;
    for (int64_t i = 0; status == SFIT_OK && i < clips; i++) {
        sfit_path path;
        sfit_file file;
        int32_t label = 0;
        SFIT_TRY(sfit_tree_find(tree, tree->files * i / clips, &path, &label, error));
        SFIT_TRY(sfit_file_open(path.text, &file, error));
        status = sfit_file_sampled_crc(&file, SFIT_DIGEST_BLOCKS / (uint64_t)clips, crc, error);
        sfit_file_close(&file);
    }
    return status;
}

const sfit_source_kind sfit_frame_source = {
    .name = "frames",
    .open = open_frames,
    .read = read_frames,
    .labels = sfit_tree_labels,
    .locate = locate_frames,
    .digest = digest_frames,
    .close = sfit_tree_close,
};
