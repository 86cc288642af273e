/* Keeps the loss, the weights and the optimizer in the program, and asks spikefit for gradients.
 * The net learns to tell which of its two inputs is the larger, while it is kept from firing much.
 *
 *     cc passes.c $(pkg-config --cflags --libs spikefit) -o passes && ./passes */
#include <spikefit.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    SAMPLES = 32,
    HIDDEN = 16,
    LAYERS = 3,
    TENSORS = 2,
    WEIGHTS = 2 * HIDDEN /* in each of the two tensors */
};

static const char MODEL[] =
    "{\"timesteps\": 8, \"input\": {\"shape\": [2]}, \"layers\": ["
    "  {\"type\": \"linear\", \"out_features\": 16, \"bias\": false},"
    "  {\"type\": \"leaky\", \"beta\": 0.9},"
    "  {\"type\": \"linear\", \"name\": \"scores\", \"out_features\": 2, \"bias\": false}],"
    " \"outputs\": [{\"layer\": \"scores\", \"over_time\": \"mean\"}]}";

static float weights[TENSORS][WEIGHTS], gradients[TENSORS][WEIGHTS];
static sfit_error error;

static void check(sfit_status status) {
    if (status != SFIT_OK) {
        (void)fprintf(stderr, "%s\n", error.message);
        exit(EXIT_FAILURE);
    }
}

/* From 0 to 1. */
static float draw(void) {
    static uint32_t state = 1;
    state = state * 1664525U + 1013904223U;
    return (float)(state >> 8U) / (float)(1U << 24U);
}

/* The squared error against one-hot targets, as a mean over the batch. */
static float loss_of(float inputs[SAMPLES][2], float scores[SAMPLES][2], float slopes[SAMPLES][2]) {
    float loss = 0;
    for (int sample = 0; sample < SAMPLES; sample++) {
        for (int side = 0; side < 2; side++) {
            const float target = inputs[sample][side] > inputs[sample][1 - side] ? 1 : 0;
            const float miss = scores[sample][side] - target;
            loss += miss * miss / SAMPLES;
            slopes[sample][side] = 2 * miss / SAMPLES;
        }
    }
    return loss;
}

static float step(sfit_net *net) {
    float inputs[SAMPLES][2];
    float scores[SAMPLES][2];
    float slopes[SAMPLES][2];
    for (int sample = 0; sample < SAMPLES; sample++) {
        inputs[sample][0] = draw();
        inputs[sample][1] = draw();
    }

    sfit_forward forward = SFIT_INIT(sfit_forward);
    sfit_backward backward = SFIT_INIT(sfit_backward);
    forward.samples = SAMPLES;
    forward.inputs = inputs[0];
    forward.tensors = (float *[]){weights[0], weights[1]};
    forward.outputs = (float *[]){scores[0]};
    check(sfit_net_forward(net, &forward, &backward.ticket, &error));

    const float loss = loss_of(inputs, scores, slopes);
    backward.output_gradients = (const float *[]){slopes[0]};
    backward.rate_gradients = (const float[LAYERS]){0, 0.05F, 0}; /* adds 0.05 times the rate */
    backward.gradients = (float *[]){gradients[0], gradients[1]};
    check(sfit_net_backward(net, &backward, &error));

    for (int tensor = 0; tensor < TENSORS; tensor++) {
        for (int at = 0; at < WEIGHTS; at++) {
            weights[tensor][at] -= 0.2F * gradients[tensor][at];
        }
    }
    return loss;
}

int main(void) {
    sfit_model *model = NULL;
    sfit_plan *plan = NULL;
    sfit_net *net = NULL;
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = SAMPLES;
    options.step = SFIT_STEP_GRADIENTS;
    options.firing_rates = true;
    check(sfit_model_parse(MODEL, strlen(MODEL), NULL, &model, &error));
    check(sfit_plan_create(model, &options, &plan, &error));
    check(sfit_net_create(plan, NULL, &net, &error));

    for (int at = 0; at < WEIGHTS; at++) {
        weights[0][at] = 2 * draw() - 1;
    }
    float loss = 1;
    for (int steps = 0; steps < 1000; steps++) {
        loss += (step(net) - loss) / 50;
    }
    printf("the loss has come down to %.2f; guessing gives 0.5\n", loss);

    sfit_net_destroy(net);
    sfit_plan_destroy(plan);
    sfit_model_destroy(model);
    return loss < 0.25F ? EXIT_SUCCESS : EXIT_FAILURE;
}
