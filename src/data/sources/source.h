/* A source is one part of a data set, of one kind. A new kind is a file that defines an
 * sfit_source_kind, and a row in the table in sets/layout.c. */
#ifndef SFIT_DATA_SOURCES_SOURCE_H
#define SFIT_DATA_SOURCES_SOURCE_H

#include "data/names.h"
#include "data/sources/arrangement.h"

/* The folder or file that a source is opened at. */
typedef struct sfit_place {
    const sfit_sample_spec *spec;
    const char *path;
    bool is_folder;
    bool holds_both_parts; /* and is opened once for each */
    sfit_listing listing;  /* empty for a file; a source may take the names for its own */
} sfit_place;

/* Where one sample is read to. */
typedef struct sfit_sample {
    sfit_workspace *workspace;
    sfit_pool *pool;
    sfit_variation variation;
    float *values, *targets; /* a source fills the first `length` steps */
    int32_t label;           /* set if the source is labelled */
    int32_t length;          /* set for a sequence, and otherwise 1 */
    bool is_spoiled;         /* set with an SFIT_INVALID that must end the pass */
} sfit_sample;

/* How many of a sample's values a source fills. */
static inline uint64_t sfit_filled(const sfit_sample_spec *spec, const sfit_sample *sample) {
    return (uint64_t)sfit_frame_elements(spec->input) * (uint64_t)sample->length;
}

/* The blocks of content that a `digest` reads from arrays; see sfit_file_sampled_crc. */
#define SFIT_DIGEST_BLOCKS 1024

typedef struct sfit_source sfit_source;

typedef struct sfit_source_kind {
    const char *name;
    size_t state_size;
    bool gives_images; /* through a canvas, which crops and normalises them */
    bool (*recognises)(const sfit_place *place);
    /* May be NULL. Otherwise parts are told by the names of folders, or of shards. */
    bool (*holds_both_parts)(const sfit_place *place);
    bool (*is_shard)(const char *path); /* may be NULL */
    /* The state starts as zeros. `close` follows even if this fails. */
    sfit_status (*open)(sfit_source *source, sfit_place *place, sfit_error *error);
    /* Called from many threads. SFIT_INVALID skips the sample, with the message as the reason;
     * SFIT_IO is tried again; SFIT_NO_MEMORY is tried again in the largest workspace. */
    sfit_status (*read)(const sfit_source *source, int64_t index, sfit_sample *sample,
                        sfit_error *error);
    /* For a labelled source. */
    sfit_status (*labels)(const sfit_source *source, sfit_stretch samples, int32_t *labels,
                          sfit_error *error);
    /* Gives a sample's file, and returns its row there, or -1 if the file is the sample. */
    int64_t (*locate)(const sfit_source *source, int64_t index, sfit_path *path);
    /* Carries a CRC-32 on over what tells this data from other data, wherever it lies. Where a
     * sample is a file, its content is left out. */
    sfit_status (*digest)(const sfit_source *source, uint32_t *crc, sfit_error *error);
    void (*close)(sfit_source *source);
} sfit_source_kind;

struct sfit_source {
    const sfit_source_kind *kind;
    const sfit_sample_spec *spec;
    sfit_part part;
    void *state;
    /* Set by `open`. */
    int64_t samples;
    bool labelled;
    sfit_target_form targets; /* never beside labels */
    size_t label_count;       /* labels are below it */
    sfit_names class_names;   /* by label; empty if labels are plain numbers */
    uint64_t bytes;           /* memory that grows with the data */
    uint64_t header_bytes;    /* the most that one header took while it was read */
    uint64_t pool_bytes;      /* that its samples need of the loader's pool */
    /* For the summary and the warnings. */
    const char *layout;
    char origin[96];  /* the part's folder, first shard or key; empty if there are no parts */
    int64_t left_out; /* files that only go with samples */
    int64_t unpaired; /* images that have no mask */
    char first_unpaired[96];
    bool has_floats;
    bool has_added_formats;   /* that release 0.1.0 skipped */
    bool shares_files;        /* with the other part, so a sample's name needs the key */
    sfit_arrangement changed; /* of an array that is not plain; all zeros if there is none */
};

extern const sfit_source_kind sfit_safetensors_source, sfit_npz_source, sfit_idx_source,
    sfit_masked_image_source, sfit_file_source;
/* The kinds that sfit_file_source hands a source over to, once it has listed the files. */
extern const sfit_source_kind sfit_image_source, sfit_frame_source;

/* Fails, saying what it is and what to do, if `example` is named as data of a kind that is not
 * read.
 */
sfit_status sfit_refuse_foreign(const char *path, const char *example, sfit_error *error);

static inline void sfit_raise(uint64_t *most, uint64_t value) {
    *most = value > *most ? value : *most;
}

#define SFIT_SKIPS_ALWAYS_ALLOWED 10
#define SFIT_MAX_SAMPLES INT64_C(0xFFFFFFFF) /* in a source */

/* Fails, naming `path`, if `more` samples would take the source past the limit. */
sfit_status sfit_source_check_room(const sfit_source *source, int64_t more, const char *path,
                                   sfit_error *error);

/* Fails, naming `what` and the model's input, if the model cannot be given images. */
sfit_status sfit_source_require_images(const sfit_source *source, const char *what,
                                       sfit_error *error);

static inline sfit_canvas sfit_sample_canvas(const sfit_source *source, const sfit_sample *sample) {
    return (sfit_canvas){.target = &source->spec->image,
                         .workspace = sample->workspace,
                         .pool = sample->pool,
                         .values = sample->values,
                         .variation = sample->variation};
}

/* Where an array lies, little-endian and row-major. */
typedef struct sfit_column {
    sfit_dtype dtype;
    uint64_t offset;
    bool is_unpacked; /* in a scratch file, and not in its own */
} sfit_column;

typedef struct sfit_value_range {
    float least, most; /* NaN if there is a value that is not whole */
} sfit_value_range;

sfit_status sfit_column_range(const sfit_file *file, sfit_column column, uint64_t count,
                              sfit_value_range *range, sfit_error *error);

/* Checks labels against the model, and raises the source's label_count to cover them. */
sfit_status sfit_source_scan_labels(sfit_source *source, const sfit_file *file, sfit_column labels,
                                    uint64_t count, sfit_error *error);
/* Does nothing if the source is not labelled. */
sfit_status sfit_source_read_labels(const sfit_source *source, const sfit_file *file,
                                    sfit_column column, sfit_stretch rows, int32_t *labels,
                                    sfit_error *error);

/* Records the form of one file's targets, which must be that of the files before it. */
sfit_status sfit_source_note_targets(sfit_source *source, sfit_target_form form, bool is_first,
                                     const char *path, sfit_error *error);

/* Records what the summary and the warnings say of stored inputs. */
void sfit_source_note_inputs(sfit_source *source, sfit_dtype dtype, const sfit_arrangement *stored);

/* Multiplies inputs that were stored as integers by the model's `scale`. */
void sfit_source_scale(const sfit_source *source, sfit_dtype dtype, float *values, size_t count);

/* For groups of samples (folders, shards) that each begin with the int64_t index of their first:
 * the group that holds sample `index`. */
const void *sfit_run_holding(const void *groups, size_t count, size_t group_size, int64_t index);

#endif
