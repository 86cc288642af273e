/* Passes over a data set, and what becomes of the files that cannot be decoded. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hooks.h"
#include "base/versioned.h"
#include "comm/comm.h"
#include "data/loader/prefetch.h"

#define DEFAULT_BATCH 8

/* What a rank tells the others of its slice of a batch. */
typedef struct slice_report {
    int64_t skipped, short_sequences;
} slice_report;

struct sfit_loader {
    const sfit_dataset *dataset;
    sfit_loader_options options;
    sfit_prefetch *prefetch;
    bool in_pass;
    int64_t position, end; /* in the pass, all ranks' samples counted */
    slice_report *reports; /* each rank's, of the latest batch */
    uint8_t *was_skipped;  /* a bit for each sample */
    int64_t skipped[2];    /* of the training part, and of the validation part */
};

static sfit_loader_options with_defaults(sfit_loader_options options) {
    options.batch = options.batch ? options.batch : DEFAULT_BATCH;
    options.threads = options.threads ? options.threads : 1;
    return options;
}

uint64_t sfit_loader_bytes(const sfit_model *model, int64_t batch, int64_t timesteps,
                           int32_t threads) {
    if (batch < 0 || timesteps < 0 || threads < 0) {
        return SFIT_TOO_BIG;
    }
    const sfit_loader_options options =
        with_defaults((sfit_loader_options){.batch = batch, .threads = threads});
    const sfit_sample_spec spec = sfit_sample_spec_of(model, timesteps);
    return sfit_add(sfit_prefetch_bytes(&spec, options.batch, options.threads),
                    SFIT_DATASET_ALLOWANCE);
}

static sfit_status set_up(sfit_loader *self, sfit_error *error) {
    const sfit_loader_options *options = &self->options;
    if (options->batch < 0 || options->threads < 0) {
        return SFIT_FAIL(error, SFIT_INVALID, "the batch size and threads must be positive");
    }
    if (!(options->max_skipped >= 0 && options->max_skipped <= 1)) {
        return SFIT_FAIL(error, SFIT_INVALID, "max_skipped must be a fraction from 0 to 1");
    }
    SFIT_TRY(sfit_dataset_check_doubt(self->dataset, error));
    const int32_t ranks = sfit_world_size(options->world);
    self->was_skipped = sfit_allocate(self->dataset->spec.hooks,
                                      (size_t)sfit_dataset_size(self->dataset) / 8 + 1, 1);
    self->reports = sfit_allocate(self->dataset->spec.hooks, (size_t)ranks, sizeof *self->reports);
    if (!self->was_skipped || !self->reports) {
        return SFIT_FAIL_MEMORY(error);
    }
    const int64_t rows = sfit_rows_of(options->batch, sfit_world_rank(options->world), ranks);
    return sfit_prefetch_create(self->dataset, sfit_max(rows, 1), options->threads, &self->prefetch,
                                error);
}

/* Ranks whose orders differ would read some samples twice and others never. */
static sfit_status agree_on_order(const sfit_dataset *dataset, const sfit_loader_options *options,
                                  sfit_error *error) {
    const int64_t order[] = {dataset->train_samples, sfit_dataset_size(dataset), options->batch,
                             (int64_t)options->seed};
    return sfit_world_agree(options->world, order, sizeof order,
                            "the number of samples, the batch size or the seed", error);
}

sfit_status sfit_loader_create(const sfit_dataset *dataset, const sfit_loader_options *options,
                               sfit_loader **loader, sfit_error *error) {
    *loader = NULL;
    sfit_loader_options given;
    sfit_versioned_read(&given, sizeof given, options);
    given = with_defaults(given);
    SFIT_TRY(agree_on_order(dataset, &given, error));
    sfit_loader *self = sfit_allocate(dataset->spec.hooks, 1, sizeof *self);
    if (self) {
        *self = (sfit_loader){.dataset = dataset, .options = given};
    }
    const sfit_status status =
        sfit_world_settle(given.world, self ? set_up(self, error) : SFIT_FAIL_MEMORY(error),
                          "making a loader", error);
    if (status == SFIT_OK) {
        *loader = self;
    } else {
        sfit_loader_destroy(self);
    }
    return status;
}

void sfit_loader_destroy(sfit_loader *loader) {
    if (loader) {
        sfit_prefetch_destroy(loader->prefetch);
        sfit_release(loader->was_skipped);
        sfit_release(loader->reports);
        sfit_release(loader);
    }
}

sfit_status sfit_loader_start(sfit_loader *loader, const sfit_pass *pass, sfit_error *error) {
    sfit_pass given;
    sfit_versioned_read(&given, sizeof given, pass);
    const int64_t train_samples = loader->dataset->train_samples;
    const int64_t first = given.part == SFIT_PART_VALIDATION ? train_samples : 0;
    const int64_t end =
        given.part == SFIT_PART_TRAIN ? train_samples : sfit_dataset_size(loader->dataset);
    const sfit_order order = {
        .first = first,
        .count = end - first,
        .shuffled = given.shuffle,
        .key = sfit_random_key(loader->options.seed, SFIT_RANDOM_SHUFFLE, (uint32_t)given.epoch),
    };
    const int64_t shared[] = {given.part, given.shuffle, given.epoch, given.position,
                              given.augment};
    SFIT_TRY(sfit_world_agree(loader->options.world, shared, sizeof shared,
                              "the order of the samples", error));
    if (given.position < 0 || given.position > order.count) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "position %" PRId64 " is outside a pass of %" PRId64 " samples",
                         given.position, order.count);
    }
    sfit_variation variation = {0};
    if (given.augment && sfit_augments(&loader->dataset->spec.augmentation)) {
        SFIT_TRY(sfit_dataset_check_augmentation(loader->dataset, error));
        variation.augmentation = &loader->dataset->spec.augmentation;
        variation.key =
            sfit_random_key(loader->options.seed, SFIT_RANDOM_AUGMENTATION, (uint32_t)given.epoch);
    }
    sfit_world *world = loader->options.world;
    const sfit_slices slices = {order, given.position, loader->options.batch,
                                sfit_world_rank(world), sfit_world_size(world)};
    SFIT_TRY(sfit_world_settle(world,
                               sfit_prefetch_start(loader->prefetch, &slices, variation, error),
                               "starting a pass over the data", error));
    loader->end = order.count;
    loader->in_pass = true;
    loader->position = given.position;
    return SFIT_OK;
}

static void report_skip(sfit_loader *self, int64_t index, const char *reason) {
    uint8_t *byte = &self->was_skipped[index / 8];
    const unsigned bit = 1U << (unsigned)(index % 8);
    if (*byte & bit) {
        return;
    }
    *byte |= bit;
    self->skipped[index >= self->dataset->train_samples]++;
    sfit_sample_name name;
    if (!sfit_dataset_sample(self->dataset, index, &name)) {
        return;
    }
    sfit_log(self->dataset->spec.hooks, SFIT_LOG_WARNING, "skipped %s: %s", name.text, reason);
    if (self->options.on_skip) {
        self->options.on_skip(self->options.context, name.text, reason);
    }
}

static slice_report report_on(const sfit_sample_spec *spec, const sfit_tray *tray) {
    slice_report report = {0};
    for (int64_t row = 0; row < tray->rows; row++) {
        if (tray->reasons[row].text[0]) {
            report.skipped++;
        } else if (spec->is_sequence) {
            report.short_sequences += tray->lengths[row] < spec->timesteps;
        }
    }
    return report;
}

/* Adds up the ranks' reports, and tells each of every skipped sample, in the batch's order. */
static sfit_status share_reports(sfit_loader *self, const sfit_tray *tray, slice_report *total,
                                 sfit_error *error) {
    sfit_world *world = self->options.world;
    const slice_report mine = report_on(&self->dataset->spec, tray);
    SFIT_TRY(sfit_world_gather(world, &mine, sizeof mine, self->reports, "loading a batch", error));
    *total = (slice_report){0};
    int64_t row = 0;
    for (int32_t rank = 0; rank < sfit_world_size(world); rank++) {
        total->skipped += self->reports[rank].skipped;
        total->short_sequences += self->reports[rank].short_sequences;
        for (int64_t i = 0; i < self->reports[rank].skipped; i++) {
            struct {
                int64_t index;
                sfit_skip_reason reason;
            } skip = {0};
            for (; rank == sfit_world_rank(world) && !skip.reason.text[0]; row++) {
                skip.index = tray->indices[row];
                skip.reason = tray->reasons[row];
            }
            SFIT_TRY(sfit_world_merge(world, &skip, sizeof skip, "naming a skipped file", error));
            report_skip(self, skip.index, skip.reason.text);
        }
    }
    return SFIT_OK;
}

static void move_row(const sfit_dataset *dataset, const sfit_tray *tray, size_t from, size_t to) {
    const size_t inputs = sfit_input_bytes(&dataset->spec);
    const size_t targets = sfit_target_elements(&dataset->spec, dataset->targets);
    memcpy(tray->inputs + to * inputs, tray->inputs + from * inputs, inputs);
    memcpy(tray->targets + to * targets, tray->targets + from * targets, targets * sizeof(float));
    tray->labels[to] = tray->labels[from];
    tray->indices[to] = tray->indices[from];
    if (dataset->spec.is_sequence) {
        tray->lengths[to] = tray->lengths[from];
    }
}

/* Closes up the rows of skipped samples, and returns how many rows are left. */
static int64_t remove_skipped(const sfit_dataset *dataset, const sfit_tray *tray) {
    size_t kept = 0;
    for (size_t row = 0; row < (size_t)tray->rows; row++) {
        if (tray->reasons[row].text[0]) {
            continue;
        }
        if (kept != row) {
            move_row(dataset, tray, row, kept);
        }
        kept++;
    }
    return (int64_t)kept;
}

static sfit_status check_skips(const sfit_loader *self, sfit_error *error) {
    const int64_t train_samples = self->dataset->train_samples;
    for (size_t i = 0; self->options.limit_skipped && i < 2; i++) {
        const int64_t files = i ? sfit_dataset_size(self->dataset) - train_samples : train_samples;
        const int64_t skipped = self->skipped[i];
        if (skipped > SFIT_SKIPS_ALWAYS_ALLOWED &&
            (double)skipped / (double)files > self->options.max_skipped) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "%s: %" PRId64 " of the %" PRId64 " %s files could not be decoded, "
                             "more than the %g%% allowed; repair or remove them, or raise "
                             "--max-skipped",
                             self->dataset->path.text, skipped, files,
                             i ? "validation" : "training", 100 * self->options.max_skipped);
        }
    }
    return SFIT_OK;
}

sfit_status sfit_loader_next(sfit_loader *loader, sfit_batch *batch, sfit_loaded *loaded,
                             sfit_error *error) {
    if (!loader->in_pass) {
        return SFIT_FAIL(error, SFIT_INVALID, "call sfit_loader_start before sfit_loader_next");
    }
    sfit_world *world = loader->options.world;
    sfit_tray tray = {0};
    slice_report total = {0};
    int64_t rows = 0;
    do {
        rows = sfit_min(loader->options.batch, loader->end - loader->position);
        SFIT_TRY(sfit_world_settle(world, sfit_prefetch_next(loader->prefetch, world, &tray, error),
                                   "loading a batch", error));
        loader->position += rows;
        SFIT_TRY(share_reports(loader, &tray, &total, error));
        SFIT_TRY(check_skips(loader, error));
    } while (rows == total.skipped && loader->position < loader->end);
    const sfit_dataset *dataset = loader->dataset;
    const sfit_batch mine = {
        .samples = remove_skipped(dataset, &tray),
        .inputs = dataset->spec.storage == SFIT_F32 ? (const float *)tray.inputs : NULL,
        .narrow_inputs = dataset->spec.storage == SFIT_F32 ? NULL : tray.inputs,
        .labels = dataset->labelled ? tray.labels : NULL,
        .targets = sfit_are_dense(dataset->targets) ? tray.targets : NULL,
        .masks = dataset->targets == SFIT_MASK_TARGETS ? (const int32_t *)tray.targets : NULL,
        .targets_per_step = dataset->targets == SFIT_STEP_TARGETS,
        .lengths = total.short_sequences > 0 ? tray.lengths : NULL,
        .position = loader->position - rows,
    };
    const sfit_loaded ours = {
        .indices = tray.indices,
        .position = loader->position,
        .samples = rows - total.skipped,
    };
    sfit_versioned_write(batch, &mine, sizeof mine);
    sfit_versioned_write(loaded, &ours, sizeof ours);
    return SFIT_OK;
}
