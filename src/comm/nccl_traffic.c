#include "comm/nccl_traffic.h"

#include "comm/collectives.h"
#include "comm/watch.h"
#include "comm/world.h"
#include "device/cuda/results.h"

/* Of the time-out. The rest is for ending the job. */
#define PATIENCE_SHARE 0.75

sfit_status sfit_traffic_open(sfit_nccl_traffic *traffic, sfit_world *world, sfit_cuda_queue *queue,
                              sfit_error *error) {
    sfit_world_info info = SFIT_INIT(sfit_world_info);
    sfit_world_describe(world, &info);
    traffic->world = world;
    traffic->queue = queue;
    traffic->patience = PATIENCE_SHARE * info.timeout_seconds;
    SFIT_TRY(sfit_cuda_create_stream(queue->api, &traffic->stream, error));
    for (int i = 0; i < SFIT_TRAFFIC_EXCHANGES; i++) {
        SFIT_TRY(sfit_cuda_create_event(queue->api, &traffic->passages[i].ready, error));
        SFIT_TRY(sfit_cuda_create_event(queue->api, &traffic->passages[i].done, error));
    }
    for (int i = 0; i < SFIT_TRAFFIC_MILESTONES; i++) {
        SFIT_TRY(sfit_cuda_create_event(queue->api, &traffic->milestones[i], error));
    }
    return SFIT_OK;
}

void sfit_traffic_close(sfit_nccl_traffic *traffic) {
    if (!traffic->stream || traffic->queue->hung) {
        return;
    }
    const sfit_cuda_api *api = traffic->queue->api;
    for (int i = 0; i < SFIT_TRAFFIC_EXCHANGES; i++) {
        sfit_cuda_destroy_event(api, traffic->passages[i].ready);
        sfit_cuda_destroy_event(api, traffic->passages[i].done);
    }
    for (int i = 0; i < SFIT_TRAFFIC_MILESTONES; i++) {
        sfit_cuda_destroy_event(api, traffic->milestones[i]);
    }
    (void)api->cudaStreamDestroy(traffic->stream);
}

static sfit_passage *passage(sfit_nccl_traffic *traffic, uint64_t number) {
    return &traffic->passages[number % SFIT_TRAFFIC_EXCHANGES];
}

static cudaEvent_t milestone(const sfit_nccl_traffic *traffic, uint64_t number) {
    return traffic->milestones[number % SFIT_TRAFFIC_MILESTONES];
}

static const char *oldest_label(sfit_nccl_traffic *traffic) {
    return traffic->finished < traffic->started ? passage(traffic, traffic->finished)->label
                                                : traffic->calling;
}

/* The observer then sees that the event is done, which frees its place in the ring. */
static sfit_status await(sfit_nccl_traffic *traffic, cudaEvent_t event, sfit_error *error) {
    return sfit_cuda_queue_await(traffic->queue, sfit_cuda_event_is_done, event, error);
}

sfit_status sfit_traffic_begin(sfit_nccl_traffic *traffic, const sfit_exchange *exchange,
                               sfit_error *error) {
    const sfit_cuda_queue *queue = traffic->queue;
    sfit_passage *next = passage(traffic, traffic->started);
    if (traffic->started - traffic->finished == SFIT_TRAFFIC_EXCHANGES) {
        SFIT_TRY(await(traffic, next->done, error));
    }
    sfit_exchange_name(exchange, next->label, sizeof next->label);
    SFIT_CUDA(queue->api, cudaEventRecord, next->ready, queue->compute);
    SFIT_CUDA(queue->api, cudaStreamWaitEvent, traffic->stream, next->ready, 0);
    traffic->calling = next->label;
    /* So that a refusal of the call itself has a name too. */
    const sfit_device_news news = {.label = oldest_label(traffic)};
    return sfit_world_hear(traffic->world, &news, error);
}

sfit_status sfit_traffic_end(sfit_nccl_traffic *traffic, uint64_t *mark, sfit_error *error) {
    traffic->calling = NULL;
    SFIT_CUDA(traffic->queue->api, cudaEventRecord, passage(traffic, traffic->started)->done,
              traffic->stream);
    *mark = ++traffic->started;
    const sfit_device_news news = {.started = 1, .label = oldest_label(traffic)};
    return sfit_world_hear(traffic->world, &news, error);
}

sfit_status sfit_traffic_wait(sfit_nccl_traffic *traffic, uint64_t mark, sfit_error *error) {
    const sfit_cuda_queue *queue = traffic->queue;
    if (mark > traffic->finished) {
        SFIT_CUDA(queue->api, cudaStreamWaitEvent, queue->compute, passage(traffic, mark - 1)->done,
                  0);
    }
    return SFIT_OK;
}

sfit_status sfit_traffic_launched(sfit_nccl_traffic *traffic, sfit_error *error) {
    const uint64_t next = traffic->ops / SFIT_TRAFFIC_MILESTONE_OPS;
    if ((traffic->ops + 1) % SFIT_TRAFFIC_MILESTONE_OPS == 0) {
        if (next - traffic->passed == SFIT_TRAFFIC_MILESTONES) {
            SFIT_TRY(await(traffic, milestone(traffic, next), error));
        }
        SFIT_CUDA(traffic->queue->api, cudaEventRecord, milestone(traffic, next),
                  traffic->queue->compute);
    }
    traffic->ops++;
    return SFIT_OK;
}

/* Counts what the GPU has finished. `*exchanging` says that it has reached the next exchange. */
static sfit_status catch_up(sfit_nccl_traffic *traffic, bool *exchanging, sfit_error *error) {
    const sfit_cuda_api *api = traffic->queue->api;
    for (bool done = true; done && traffic->passed < traffic->ops / SFIT_TRAFFIC_MILESTONE_OPS;) {
        SFIT_TRY(sfit_cuda_event_is_done(api, milestone(traffic, traffic->passed), &done, error));
        traffic->passed += done;
    }
    for (; traffic->finished < traffic->started; traffic->finished++) {
        const sfit_passage *oldest = passage(traffic, traffic->finished);
        bool done = false;
        SFIT_TRY(sfit_cuda_event_is_done(api, oldest->done, &done, error));
        if (!done) {
            return sfit_cuda_event_is_done(api, oldest->ready, exchanging, error);
        }
    }
    return SFIT_OK;
}

sfit_status sfit_traffic_watch(sfit_nccl_traffic *traffic, bool waiting, sfit_error *error) {
    const uint64_t finished = traffic->finished;
    const uint64_t passed = traffic->passed;
    bool exchanging = false;
    SFIT_TRY(catch_up(traffic, &exchanging, error));
    const sfit_device_news news = {
        .finished = traffic->finished - finished,
        .moved = traffic->finished > finished || traffic->passed > passed,
        .waiting = waiting && (exchanging || traffic->calling),
        .label = oldest_label(traffic),
    };
    SFIT_TRY(sfit_world_hear(traffic->world, &news, error));
    const double now = sfit_seconds();
    if (!waiting || news.waiting) {
        traffic->moved_at = 0;
    } else if (news.moved || traffic->moved_at == 0) {
        traffic->moved_at = now;
    } else if (now - traffic->moved_at >= traffic->patience) {
        return SFIT_FAIL(error, SFIT_DEVICE, "GPU %d has finished nothing for %.3g s",
                         traffic->queue->ordinal, traffic->patience);
    }
    return SFIT_OK;
}
