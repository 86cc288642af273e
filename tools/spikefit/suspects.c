#include "suspects.h"

#include "common/process.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_NAMED 64

typedef struct suspects {
    int64_t count, indices[MOST_NAMED];
    int64_t largest_index;
    float largest; /* of the inputs, in magnitude */
} suspects;

static void add_index(suspects *all, int64_t index) {
    if (all->count < MOST_NAMED) {
        all->indices[all->count] = index;
    }
    all->count++;
}

static void offer_value(suspects *all, float value, int64_t index) {
    if (fabsf(value) > fabsf(all->largest)) {
        all->largest = value;
        all->largest_index = index;
    }
}

static int64_t sample_elements(const sfit_session *session) {
    const sfit_model_info *model = &session->model;
    int64_t elements = model->encoding == SFIT_ENCODING_SEQUENCE ? session->job.timesteps : 1;
    for (int32_t axis = 0; axis < model->input.rank; axis++) {
        elements *= model->input.dims[axis];
    }
    return elements;
}

static sfit_status read_own(const sfit_session *session, const sfit_pass *pass, int64_t end,
                            suspects *own, sfit_error *error) {
    const int64_t elements = sample_elements(session);
    sfit_batch batch = SFIT_INIT(sfit_batch);
    sfit_loaded loaded = SFIT_INIT(sfit_loaded);
    SFIT_TOOL_TRY(sfit_loader_start(session->loader, pass, error));
    do {
        SFIT_TOOL_TRY(sfit_loader_next(session->loader, &batch, &loaded, error));
        for (int64_t sample = 0; sample < batch.samples; sample++) {
            add_index(own, loaded.indices[sample]);
            for (int64_t i = 0; batch.inputs && i < elements; i++) {
                offer_value(own, batch.inputs[sample * elements + i], loaded.indices[sample]);
            }
        }
    } while (loaded.samples > 0 && loaded.position < end);
    return SFIT_OK;
}

static sfit_sample_name name_of(const sfit_session *session, int64_t index) {
    sfit_sample_name name = {""};
    (void)sfit_dataset_sample(session->dataset, index, &name);
    return name;
}

static void print(const sfit_session *session, const suspects *all) {
    char list[3072] = "";
    int64_t named = 0;
    for (size_t used = 0; named < all->count && named < MOST_NAMED; named++) {
        const sfit_sample_name name = name_of(session, all->indices[named]);
        if (used + strlen(name.text) + sizeof ", " > sizeof list) {
            break;
        }
        used = (size_t)(stpcpy(stpcpy(list + used, named ? ", " : ""), name.text) - list);
    }
    char more[48] = "";
    if (named < all->count) {
        snprintf(more, sizeof more, " and %" PRId64 " more", all->count - named);
    }
    sfit_process_note("the samples were %s%s", list, more);
    if (all->largest != 0) {
        sfit_process_note("their largest input value is %g, in %s", (double)all->largest,
                          name_of(session, all->largest_index).text);
    }
}

void sfit_suspects_name(sfit_session *session, sfit_pass pass, int64_t end) {
    const sfit_ranks *ranks = &session->ranks;
    const char *what = "naming samples";
    sfit_error unused = {""};
    suspects own = {0};
    suspects *each = calloc((size_t)ranks->count, sizeof *each);
    sfit_status status = read_own(session, &pass, end, &own, &unused);
    status = sfit_world_settle(ranks->world, each ? status : SFIT_NO_MEMORY, what, &unused);
    if (status == SFIT_OK) {
        status = sfit_world_gather(ranks->world, &own, sizeof own, each, what, &unused);
    }
    if (status == SFIT_OK && each && ranks->is_first) {
        for (const suspects *other = each + 1; other < each + ranks->count; other++) {
            for (int64_t i = 0; i < other->count; i++) {
                add_index(each, other->indices[i % MOST_NAMED]);
            }
            offer_value(each, other->largest, other->largest_index);
        }
        sfit_progress_clear(&session->progress);
        print(session, each);
    }
    free(each);
}
