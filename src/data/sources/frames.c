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
                         "read; save an array of floats or integers, and integrate events into "
                         "frames first",
                         path, key);
    }
    return SFIT_OK;
}

/* A classifier that is given clips has most likely been given the wrong encoding. */
static bool takes_clips(const sfit_source *source) {
    const sfit_tree *tree = source->state;
    const sfit_sample_spec *spec = source->spec;
    return !spec->is_sequence && !(tree->has_classes && spec->takes_labels && spec->output.flat);
}

static sfit_status refuse_keys(const sfit_file *file, sfit_error *error) {
    sfit_npz_keys keys;
    (void)sfit_npz_list(file, &keys, NULL);
    return SFIT_FAIL(error, SFIT_INVALID,
                     "%s has no key \"frames\" (its keys are %s); save one sample with "
                     "np.savez(path, frames=...), or a set with np.savez(path, x=..., y=...). "
                     "Events must be integrated into frames: of SpikingJelly's data, give a folder "
                     "frames_number_* or duration_*, not events_np",
                     file->path, sfit_npz_keys_text(&keys).text);
}

static sfit_status check_frames(const sfit_source *source, const sfit_npy_header *frames,
                                const sfit_file *file, sfit_arrangement *stored,
                                sfit_error *error) {
    const sfit_sample_spec *spec = source->spec;
    const sfit_stored_shape *shape = &frames->shape;
    SFIT_TRY(frames->exists ? SFIT_OK : refuse_keys(file, error));
    SFIT_TRY(check_dtype(frames, "frames", file->path, error));
    const bool may_be_clip = takes_clips(source);
    const bool is_clip = may_be_clip && shape->rank > sfit_frame_shape(spec->input).rank;
    if (!sfit_arrange(spec, shape, is_clip, stored) &&
        !(may_be_clip && sfit_arrange(spec, shape, true, stored))) {
        return sfit_refuse_shape(spec, shape, is_clip, file->path, "frames", error);
    }
    return spec->is_sequence ? sfit_check_steps(spec, stored->extent.steps, file->path, error)
                             : SFIT_OK;
}

static sfit_status check_targets(const sfit_source *source, const sfit_npy_header *targets,
                                 sfit_extent extent, const char *path, sfit_target_form *form,
                                 sfit_error *error) {
    *form = SFIT_NO_TARGETS;
    if (!targets->exists) {
        return SFIT_OK;
    }
    SFIT_TRY(check_dtype(targets, "targets", path, error));
    return sfit_match_targets(source->spec, &targets->shape, extent, path, "targets", form, error);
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
static sfit_status survey_opened(survey *self, const sfit_file *file, int64_t *samples,
                                 sfit_error *error) {
    *samples = 1;
    const sfit_status status = read_headers(self, file, error);
    SFIT_TRY(status == SFIT_INVALID ? SFIT_OK : status);
    sfit_arrangement stored = {0};
    if (status == SFIT_OK || self->frames.exists) {
        SFIT_TRY(check_frames(self->source, &self->frames, file, &stored, error));
    }
    if (status != SFIT_OK) {
        return SFIT_OK;
    }
    SFIT_TRY(note_targets(self, stored.extent, file->path, error));
    sfit_source_note_inputs(self->source, self->frames.dtype, &stored);
    *samples = stored.extent.rows == SFIT_NO_AXIS ? 1 : stored.extent.rows;
    self->decodable++;
    return SFIT_OK;
}

static sfit_status survey_file(survey *self, const char *path, int64_t *samples,
                               sfit_error *error) {
    sfit_file file;
    SFIT_TRY(sfit_file_open(path, &file, error));
    const sfit_status status = survey_opened(self, &file, samples, error);
    sfit_file_close(&file);
    return status;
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
    sfit_tree *tree = source->state;
    if (!source->spec->output.flat) { /* no classifier, so its folders are only folders */
        source->labelled = false;
        source->label_count = 0;
        sfit_names_free(&source->class_names);
    }
    const char *loose = place->is_folder ? "NumPy files" : "a NumPy file";
    source->layout = source->labelled ? "NumPy files in class folders" : loose;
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
    const int64_t *first =
        sfit_run_holding(tree->firsts, (size_t)tree->files, sizeof *first, index);
    const int64_t file = first - tree->firsts;
    if ((file + 1 < tree->files ? first[1] : source->samples) - *first > 1) {
        *row = index - *first;
    }
    return file;
}

/* Testing the checksum of a whole clip for each of its frames would take too long. */
static sfit_status verify(sfit_npy *array, sfit_extent extent, sfit_error *error) {
    return extent.rows > 1 ? SFIT_OK : sfit_npy_verify(array, error);
}

static sfit_status read_inputs(const sfit_sample_spec *spec, sfit_npy *array,
                               const sfit_arrangement *stored, int64_t row, sfit_sample *sample,
                               sfit_error *error) {
    sfit_stretch stretch = sfit_stored_stretch(spec, stored, row, sample->length);
    if (sfit_is_plain(spec, stored)) {
        return sfit_npy_read(array, stretch.first, stretch.count, sample->values, error);
    }
    sfit_placer placer = sfit_placer_for(spec, stored, row, sample->length, sample->values);
    if (array->header.is_column_major) {
        placer.is_column_major = true;
        stretch = (sfit_stretch){0, sfit_stored_elements(&array->header.shape)};
    }
    SFIT_TRY(sfit_placer_begin(&placer, sample->workspace, error));
    SFIT_TRY(sfit_npy_skip(array, stretch.first, error));
    float piece[SFIT_PLACER_PIECE];
    for (uint64_t left = stretch.count; left > 0;) {
        const size_t count = left < SFIT_PLACER_PIECE ? left : SFIT_PLACER_PIECE;
        SFIT_TRY(sfit_npy_read_next(array, count, piece, error));
        sfit_placer_add(&placer, piece, count);
        left -= count;
    }
    return SFIT_OK;
}

static sfit_status read_file(const sfit_source *source, const sfit_file *file, int64_t row,
                             sfit_sample *sample, sfit_error *error) {
    const sfit_sample_spec *spec = source->spec;
    sfit_npy array;
    sfit_arrangement stored;
    SFIT_TRY(open_frames_in(file, sample->workspace, &array, error));
    if (!array.header.exists) { /* the survey let it pass only because it is damaged */
        return SFIT_FAIL(error, SFIT_INVALID, "it is damaged, and has no key \"frames\"");
    }
    if (check_frames(source, &array.header, file, &stored, NULL) != SFIT_OK ||
        row >= sfit_max(stored.extent.rows, 1)) {
        return sfit_fail_changed(file->path, error);
    }
    const sfit_extent extent = stored.extent;
    sample->length = spec->is_sequence ? (int32_t)sfit_min(extent.steps, spec->timesteps) : 1;
    SFIT_TRY(read_inputs(spec, &array, &stored, row, sample, error));
    SFIT_TRY(verify(&array, extent, error));
    sfit_source_scale(source, array.header.dtype, sample->values, sfit_filled(spec, sample));
    if (source->targets == SFIT_NO_TARGETS) {
        return SFIT_OK;
    }
    sfit_target_form form = SFIT_NO_TARGETS;
    SFIT_TRY(sfit_npy_open(file, "targets", false, sample->workspace, &array, error));
    if (check_targets(source, &array.header, extent, file->path, &form, NULL) != SFIT_OK ||
        form != source->targets) {
        return sfit_fail_changed(file->path, error);
    }
    const sfit_stretch targets = sfit_target_stretch(spec, form, extent, row, sample->length);
    SFIT_TRY(sfit_npy_read(&array, targets.first, targets.count, sample->targets, error));
    return verify(&array, extent, error);
}

static sfit_status read_frames(const sfit_source *source, int64_t index, sfit_sample *sample,
                               sfit_error *error) {
    sfit_path path;
    sfit_file file;
    int64_t row = 0;
    const int64_t listed = file_of(source, index, &row);
    SFIT_TRY(sfit_tree_find(source->state, listed, &path, &sample->label, error));
    SFIT_TRY(sfit_file_open(path.text, &file, error));
    const sfit_status status = read_file(source, &file, sfit_max(row, 0), sample, error);
    sfit_file_close(&file);
    return sfit_tree_note_reading(source->state, listed, &file, status, error);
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
