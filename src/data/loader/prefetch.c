#include "data/loader/prefetch.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/error.h"
#include "base/hooks.h"
#include "comm/comm.h"
#include "data/formats/image/image.h"
#include "data/formats/zip.h"

#define TRAYS 2
#define MAX_THREADS 16
#define SAMPLES_PER_WORKER 8
#define STACK_BYTES (1024 * 1024)
#define THREAD_BYTES (128 * 1024) /* the stack that one touches, and giflib's tables */
#define STALL_SECONDS 600
#define NO_FAILURE INT64_MAX

typedef struct worker {
    sfit_prefetch *owner;
    pthread_t thread;
    sfit_workspace workspace;
    float *values; /* one sample, on its way to a narrow row */
} worker;

struct sfit_prefetch {
    const sfit_dataset *dataset;
    int64_t batch;
    char *block;
    void *memory; /* aligned, in the block */
    sfit_tray trays[TRAYS];
    worker workers[MAX_THREADS];
    int32_t worker_count, started;
    sfit_workspace largest; /* shared, for the rare image that a worker's own cannot hold */
    pthread_mutex_t largest_lock;
    sfit_pool pool;

    pthread_mutex_t lock; /* guards all that follows */
    pthread_cond_t work_ready, work_done;
    sfit_slices slices; /* these two change only while no worker is busy */
    sfit_variation variation;
    /* Positions among this rank's samples: their end, the first not yet handed over, the first
     * that no worker has taken, and the first whose tray is not free. */
    int64_t end, handed, claimed, limit;
    int64_t finished[TRAYS], finished_ever;
    int32_t busy;
    int64_t failed_position; /* the earliest, so that the same error is reported every time */
    sfit_status failure;
    sfit_error failure_message;
    bool stopping, stalled;
};

/* ---- Memory -------------------------------------------------------------------------------- */

/* Hands out pieces of one block or, without a block, only adds up their sizes. */
typedef struct divider {
    uint8_t *block;
    uint64_t used;
} divider;

static void *piece(divider *from, uint64_t count, size_t size) {
    void *start = from->block ? from->block + from->used : NULL;
    from->used =
        sfit_add(from->used, sfit_round_up(sfit_mul(count, size), SFIT_WORKSPACE_ALIGNMENT));
    return start;
}

static sfit_workspace workspace_piece(divider *from, uint64_t bytes) {
    const size_t size = sfit_round_up(bytes, SFIT_WORKSPACE_ALIGNMENT);
    return (sfit_workspace){.memory = piece(from, size, 1), .size = size};
}

/* The one account of the buffers, for planning and for allocating. Returns their size. */
static uint64_t lay_out(sfit_prefetch *self, const sfit_sample_spec *spec,
                        sfit_target_form targets) {
    divider memory = {.block = self->memory};
    const uint64_t batch = (uint64_t)self->batch;
    for (sfit_tray *tray = self->trays; tray < self->trays + TRAYS; tray++) {
        tray->inputs = piece(&memory, sfit_mul(batch, sfit_input_bytes(spec)), 1);
        tray->targets = piece(&memory, sfit_mul(batch, sfit_target_elements(spec, targets)),
                              sizeof *tray->targets);
        tray->lengths = piece(&memory, spec->is_sequence ? batch : 0, sizeof *tray->lengths);
        tray->labels = piece(&memory, batch, sizeof *tray->labels);
        tray->indices = piece(&memory, batch, sizeof *tray->indices);
        tray->reasons = piece(&memory, batch, sizeof *tray->reasons);
    }
    uint64_t workspace = SFIT_ZIP_WORKSPACE;
    workspace += spec->resize == SFIT_RESAMPLE_NEVER ? 0 : sfit_placer_workspace(spec->input);
    sfit_raise(&workspace, sfit_crops(&spec->augmentation) ? sfit_crop_workspace(spec->input) : 0);
    sfit_raise(&workspace, spec->takes_images ? sfit_image_usual_workspace(&spec->image) : 0);
    for (int32_t i = 0; i < self->worker_count; i++) {
        self->workers[i].workspace = workspace_piece(&memory, workspace);
        self->workers[i].values =
            piece(&memory, spec->storage == SFIT_F32 ? 0 : spec->elements, sizeof(float));
    }
    if (spec->takes_images) {
        self->largest = workspace_piece(&memory, sfit_image_largest_workspace(&spec->image));
    }
    return memory.used;
}

/* Each worker holds a narrow sample as floats, so there must be few of them beside the batch. */
static int32_t workers_for(const sfit_sample_spec *spec, int64_t batch, int32_t threads) {
    const int64_t most =
        spec->storage == SFIT_F32 ? batch : sfit_ceil_div(batch, SAMPLES_PER_WORKER);
    return (int32_t)sfit_min(sfit_min(threads, MAX_THREADS), most);
}

uint64_t sfit_prefetch_bytes(const sfit_sample_spec *spec, int64_t batch, int32_t threads) {
    sfit_prefetch unmade = {.batch = batch, .worker_count = workers_for(spec, batch, threads)};
    return sfit_add(lay_out(&unmade, spec, sfit_largest_targets(spec)),
                    sizeof unmade + (uint64_t)unmade.worker_count * THREAD_BYTES);
}

/* ---- The workers --------------------------------------------------------------------------- */

static sfit_status read_in_any_workspace(worker *self, int64_t index, sfit_sample *sample,
                                         sfit_error *error) {
    sfit_prefetch *owner = self->owner;
    sample->workspace = &self->workspace;
    sfit_status status = sfit_dataset_read(owner->dataset, index, sample, error);
    if (status != SFIT_NO_MEMORY) {
        return status;
    }
    pthread_mutex_lock(&owner->largest_lock);
    sample->workspace = &owner->largest;
    status = sfit_dataset_read(owner->dataset, index, sample, error);
    if (owner->largest.exhausted) {
        status = SFIT_FAIL(error, SFIT_INVALID, "too wide to decode in the memory set aside");
    }
    pthread_mutex_unlock(&owner->largest_lock);
    return status;
}

/* A value that does not fit is the model's mistake and not the file's, so it ends the pass. */
static sfit_status narrow(const sfit_dataset *dataset, int64_t index, const float *values,
                          uint8_t *row, sfit_error *error) {
    const sfit_status status = sfit_narrow(&dataset->spec, values, row, error);
    sfit_sample_name name;
    if (status != SFIT_OK && sfit_dataset_sample(dataset, index, &name)) {
        sfit_error_prefix(error, "%s", name.text);
    }
    return status;
}

/* Undecodable content is no failure: it leaves a reason in its row. */
static sfit_status fill_row(worker *self, const sfit_tray *tray, int64_t row, int64_t index,
                            sfit_error *error) {
    const sfit_dataset *dataset = self->owner->dataset;
    const sfit_sample_spec *spec = &dataset->spec;
    uint8_t *inputs = tray->inputs + (size_t)row * sfit_input_bytes(spec);
    sfit_sample sample = {
        .pool = &self->owner->pool,
        .variation = self->owner->variation,
        .values = spec->storage == SFIT_F32 ? (float *)inputs : self->values,
        .targets = tray->targets + (size_t)row * sfit_target_elements(spec, dataset->targets),
    };
    sample.variation.index = index;
    sfit_status status = SFIT_OK;
    int attempts = 0;
    do {
        status = read_in_any_workspace(self, index, &sample, error);
    } while (sfit_retry(status, &attempts));
    if (status == SFIT_OK && spec->storage != SFIT_F32) {
        SFIT_TRY(narrow(dataset, index, self->values, inputs, error));
    }
    sfit_skip_reason *reason = &tray->reasons[row];
    reason->text[0] = '\0';
    if (status == SFIT_INVALID) {
        snprintf(reason->text, sizeof reason->text, "%.*s", (int)sizeof reason->text - 1,
                 error->message);
    }
    if (spec->is_sequence) {
        tray->lengths[row] = sample.length;
    }
    tray->labels[row] = sample.label;
    tray->indices[row] = index;
    return status == SFIT_INVALID && !sample.is_spoiled ? SFIT_OK : status;
}

static size_t tray_at(const sfit_prefetch *self, int64_t position) {
    return (size_t)(position / self->batch % TRAYS);
}

static bool has_work(const sfit_prefetch *self) {
    return !self->stopping && self->claimed < self->limit && self->failed_position == NO_FAILURE;
}

/* Called with the lock, which it drops while it reads. */
static void do_next_sample(worker *self) {
    sfit_prefetch *owner = self->owner;
    const int64_t position = owner->claimed++;
    const size_t tray = tray_at(owner, position);
    const int64_t row = position % owner->batch;
    owner->busy++;
    pthread_mutex_unlock(&owner->lock);

    const int64_t index = sfit_slices_at(&owner->slices, position / owner->batch, row);
    sfit_error error;
    const sfit_status status = fill_row(self, &owner->trays[tray], row, index, &error);

    pthread_mutex_lock(&owner->lock);
    if (status == SFIT_OK) {
        owner->finished[tray]++;
    } else if (position < owner->failed_position) {
        owner->failed_position = position;
        owner->failure = status;
        owner->failure_message = error;
    }
    owner->busy--;
    owner->finished_ever++;
    /* Waking the caller for every sample would cost more than reading a small one. */
    if (owner->finished[tray] == owner->batch || (owner->busy == 0 && !has_work(owner))) {
        pthread_cond_signal(&owner->work_done);
    }
}

static void *work(void *argument) {
    worker *self = argument;
    sfit_prefetch *owner = self->owner;
    pthread_mutex_lock(&owner->lock);
    while (!owner->stopping) {
        if (has_work(owner)) {
            do_next_sample(self);
        } else {
            pthread_cond_wait(&owner->work_ready, &owner->lock);
        }
    }
    pthread_mutex_unlock(&owner->lock);
    return NULL;
}

/* ---- The caller's side --------------------------------------------------------------------- */

/* Called with the lock. It counts single seconds, so that neither a job that was suspended nor a
 * clock that was set is taken for a stall. */
static sfit_status await(sfit_prefetch *self, bool (*is_ready)(const sfit_prefetch *),
                         sfit_world *world, sfit_error *error) {
    int idle_seconds = 0;
    while (!self->stalled && !is_ready(self)) {
        const int64_t finished_before = self->finished_ever;
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_sec++;
        const int result = pthread_cond_timedwait(&self->work_done, &self->lock, &deadline);
        idle_seconds =
            self->finished_ever == finished_before ? idle_seconds + (result == ETIMEDOUT) : 0;
        self->stalled = idle_seconds >= STALL_SECONDS;
        SFIT_TRY(self->finished_ever == finished_before ? SFIT_OK
                                                        : sfit_world_progress(world, error));
    }
    if (self->stalled) {
        return SFIT_FAIL(error, SFIT_IO,
                         "reading %s has made no progress for %d seconds; check its file system",
                         self->dataset->path.text, STALL_SECONDS);
    }
    return SFIT_OK;
}

static int64_t next_rows(const sfit_prefetch *self) {
    return sfit_min(self->batch, self->end - self->handed);
}

static bool is_idle(const sfit_prefetch *self) {
    return self->busy == 0;
}

static bool next_is_whole(const sfit_prefetch *self) {
    return self->finished[tray_at(self, self->handed)] == next_rows(self);
}

static bool next_is_settled(const sfit_prefetch *self) {
    return next_is_whole(self) || (self->failed_position != NO_FAILURE && is_idle(self));
}

static void free_trays(sfit_prefetch *self) {
    self->limit = sfit_min(self->end, self->handed + TRAYS * self->batch);
    pthread_cond_broadcast(&self->work_ready);
}

sfit_status sfit_prefetch_start(sfit_prefetch *prefetch, const sfit_slices *slices,
                                sfit_variation variation, sfit_error *error) {
    pthread_mutex_lock(&prefetch->lock);
    prefetch->limit = 0;
    const sfit_status status = await(prefetch, is_idle, NULL, error);
    if (status == SFIT_OK) {
        prefetch->slices = *slices;
        prefetch->variation = variation;
        prefetch->end = sfit_slices_count(slices);
        prefetch->handed = prefetch->claimed = 0;
        prefetch->failed_position = NO_FAILURE;
        memset(prefetch->finished, 0, sizeof prefetch->finished);
        free_trays(prefetch);
    }
    pthread_mutex_unlock(&prefetch->lock);
    return status;
}

static sfit_status hand_over(sfit_prefetch *self, sfit_world *world, sfit_tray *tray,
                             sfit_error *error) {
    free_trays(self);
    SFIT_TRY(await(self, next_is_settled, world, error));
    if (!next_is_whole(self)) {
        return SFIT_FAIL(error, self->failure, "%s", self->failure_message.message);
    }
    const size_t index = tray_at(self, self->handed);
    *tray = self->trays[index];
    tray->rows = next_rows(self);
    self->finished[index] = 0;
    self->handed += tray->rows;
    return SFIT_OK;
}

sfit_status sfit_prefetch_next(sfit_prefetch *prefetch, sfit_world *world, sfit_tray *tray,
                               sfit_error *error) {
    pthread_mutex_lock(&prefetch->lock);
    const sfit_status status = hand_over(prefetch, world, tray, error);
    pthread_mutex_unlock(&prefetch->lock);
    return status;
}

/* Signals are blocked in the workers, so that the program's handlers run on its own threads. */
static sfit_status start_workers(sfit_prefetch *self, sfit_error *error) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0) {
        return SFIT_FAIL_MEMORY(error);
    }
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int code = pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (code == 0 && self->started < self->worker_count) {
        worker *next = &self->workers[self->started];
        next->owner = self;
        code = pthread_create(&next->thread, &attributes, work, next);
        self->started += code == 0;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return code == 0 ? SFIT_OK
                     : SFIT_FAIL(error, SFIT_NO_MEMORY,
                                 "cannot start %" PRId32 " threads to load data; ask for fewer",
                                 self->worker_count);
}

/* Every page is touched now: a shortage shows at the start, and memory use is flat after it. */
static sfit_status allocate(sfit_prefetch *self, sfit_error *error) {
    const uint64_t bytes = lay_out(self, &self->dataset->spec, self->dataset->targets);
    self->block =
        sfit_allocate(self->dataset->spec.hooks, 1, sfit_add(bytes, SFIT_WORKSPACE_ALIGNMENT));
    if (!self->block) {
        return SFIT_FAIL(error, SFIT_NO_MEMORY, "no host memory to load batches of %" PRId64,
                         self->batch);
    }
    self->memory = self->block + -(uintptr_t)self->block % SFIT_WORKSPACE_ALIGNMENT;
    memset(self->memory, 0, bytes);
    lay_out(self, &self->dataset->spec, self->dataset->targets);
    return SFIT_OK;
}

sfit_status sfit_prefetch_create(const sfit_dataset *dataset, int64_t batch, int32_t threads,
                                 sfit_prefetch **prefetch, sfit_error *error) {
    sfit_prefetch *self = sfit_allocate(dataset->spec.hooks, 1, sizeof *self);
    if (!self) {
        return SFIT_FAIL_MEMORY(error);
    }
    *self = (sfit_prefetch){
        .dataset = dataset,
        .batch = batch,
        .worker_count = workers_for(&dataset->spec, batch, threads),
        .largest_lock = PTHREAD_MUTEX_INITIALIZER,
        .pool = sfit_pool_of(dataset->spec.hooks, sfit_dataset_pool_bytes(dataset)),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .work_ready = PTHREAD_COND_INITIALIZER,
        .work_done = PTHREAD_COND_INITIALIZER,
    };
    sfit_status status = allocate(self, error);
    if (status == SFIT_OK) {
        status = start_workers(self, error);
    }
    if (status == SFIT_OK) {
        *prefetch = self;
    } else {
        sfit_prefetch_destroy(self);
    }
    return status;
}

/* A thread that is stuck in a dead file system can be neither stopped nor waited for, so it is
 * left all that it might touch. */
static void abandon(sfit_prefetch *self) {
    ((sfit_dataset *)self->dataset)->abandoned = true;
    for (int32_t i = 0; i < self->started; i++) {
        pthread_detach(self->workers[i].thread);
    }
}

void sfit_prefetch_destroy(sfit_prefetch *prefetch) {
    if (!prefetch) {
        return;
    }
    pthread_mutex_lock(&prefetch->lock);
    prefetch->stopping = true;
    pthread_cond_broadcast(&prefetch->work_ready);
    (void)await(prefetch, is_idle, NULL, NULL);
    const bool is_stuck = !is_idle(prefetch);
    pthread_mutex_unlock(&prefetch->lock);
    if (is_stuck) {
        abandon(prefetch);
        return;
    }
    for (int32_t i = 0; i < prefetch->started; i++) {
        pthread_join(prefetch->workers[i].thread, NULL);
    }
    pthread_cond_destroy(&prefetch->work_ready);
    pthread_cond_destroy(&prefetch->work_done);
    pthread_mutex_destroy(&prefetch->lock);
    pthread_mutex_destroy(&prefetch->largest_lock);
    sfit_pool_destroy(&prefetch->pool);
    sfit_release(prefetch->block);
    sfit_release(prefetch);
}
