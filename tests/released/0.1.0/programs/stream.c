/* Feeds two neurons a timestep at a time, in memory of the program's own, and resets them halfway.
 *
 *     cc stream.c $(pkg-config --cflags --libs spikefit) -o stream && ./stream */
#include <spikefit.h>
#include <stdio.h>

static const char MODEL[] = "{\"timesteps\": 1, \"input\": {\"shape\": [2]},"
                            " \"layers\": [{\"type\": \"if\", \"v_threshold\": 1}]}";

static char memory[1 << 16];

static sfit_status create(const sfit_plan *plan, sfit_net **net, sfit_error *error) {
    const size_t lead = -(uintptr_t)memory % SFIT_ARENA_ALIGNMENT;
    sfit_net_options options = SFIT_INIT(sfit_net_options);
    options.arena = memory + lead;
    options.arena_bytes = sizeof memory - lead;
    return sfit_net_create(plan, &options, net, error);
}

/* A trained net would first get its weights from sfit_net_load. */
static sfit_status feed(sfit_net *net, int steps, sfit_error *error) {
    const float currents[2] = {0.5F, 0.25F};
    float spikes[2];
    sfit_batch batch = SFIT_INIT(sfit_batch);
    batch.samples = 1;
    batch.inputs = currents;
    sfit_result result = SFIT_INIT(sfit_result);
    result.outputs = spikes;
    for (int step = 0; step < steps; step++) {
        const sfit_status status = sfit_net_evaluate(net, &batch, &result, error);
        if (status != SFIT_OK) {
            return status;
        }
        printf("%.0f%.0f%c", spikes[0], spikes[1], step + 1 < steps ? ' ' : '\n');
    }
    return SFIT_OK;
}

int main(void) {
    sfit_model *model = NULL;
    sfit_plan *plan = NULL;
    sfit_net *net = NULL;
    sfit_error error;
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = 1;
    options.threads = 1;
    options.streaming = true;
    const bool done = sfit_model_parse(MODEL, sizeof MODEL - 1, NULL, &model, &error) == SFIT_OK &&
                      sfit_plan_create(model, &options, &plan, &error) == SFIT_OK &&
                      create(plan, &net, &error) == SFIT_OK && feed(net, 3, &error) == SFIT_OK &&
                      sfit_net_reset(net, SFIT_ALL_SAMPLES, &error) == SFIT_OK &&
                      feed(net, 8, &error) == SFIT_OK;
    if (!done) {
        fprintf(stderr, "%s\n", error.message);
    }
    sfit_net_destroy(net);
    sfit_plan_destroy(plan);
    sfit_model_destroy(model);
    return done ? 0 : 1;
}
