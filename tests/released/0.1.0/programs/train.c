/* Builds a network by calls and trains it on arrays in memory: which half of the input is louder?
 *
 *     cc train.c $(pkg-config --cflags --libs spikefit) -o train && ./train weights.safetensors */
#include <spikefit.h>
#include <stdio.h>

enum {
    BATCH = 32,
    INPUTS = 16,
    STEPS = 200
};

static sfit_status build(sfit_model **model, sfit_error *error) {
    sfit_builder *b = NULL;
    sfit_status status = sfit_builder_create(NULL, &b, error);
    if (status != SFIT_OK) {
        return status;
    }
    sfit_builder_number(b, "timesteps", 8);
    sfit_builder_numbers(b, "input.shape", (const double[]){INPUTS}, 1);
    sfit_builder_text(b, "loss.over_time", "mean");
    sfit_builder_text(b, "optimizer.type", "adam");
    sfit_builder_number(b, "optimizer.lr", 0.01);
    sfit_builder_layer(b, "linear", "hidden");
    sfit_builder_number(b, "out_features", 32);
    sfit_builder_layer(b, "leaky", NULL);
    sfit_builder_number(b, "beta", 0.9);
    sfit_builder_layer(b, "linear", "readout");
    sfit_builder_number(b, "out_features", 2);
    status = sfit_builder_finish(b, model, error);
    sfit_builder_destroy(b);
    return status;
}

static void draw(uint32_t *seed, float inputs[BATCH][INPUTS], int32_t labels[BATCH]) {
    for (int sample = 0; sample < BATCH; sample++) {
        labels[sample] = sample % 2;
        for (int i = 0; i < INPUTS; i++) {
            *seed = *seed * 1664525U + 1013904223U;
            const float noise = (float)(*seed >> 8U) / 16777216.0F;
            inputs[sample][i] = noise + (i / (INPUTS / 2) == labels[sample] ? 0.4F : 0.0F);
        }
    }
}

static sfit_status train(sfit_net *net, sfit_error *error) {
    float inputs[BATCH][INPUTS];
    int32_t labels[BATCH];
    uint32_t seed = 1;
    sfit_batch batch = SFIT_INIT(sfit_batch);
    batch.samples = BATCH;
    batch.inputs = &inputs[0][0];
    batch.labels = labels;
    sfit_status status = SFIT_OK;
    for (int step = 1; status == SFIT_OK && step <= STEPS; step++) {
        sfit_result result = SFIT_INIT(sfit_result);
        draw(&seed, inputs, labels);
        status = sfit_net_train(net, &batch, &result, error);
        if (status == SFIT_OK && step % 50 == 0) {
            printf("step %d: loss %.3f, %d of %d right\n", step, result.loss, (int)result.correct,
                   BATCH);
        }
    }
    return status;
}

int main(int argc, char **argv) {
    sfit_model *model = NULL;
    sfit_plan *plan = NULL;
    sfit_net *net = NULL;
    sfit_error error;
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = BATCH;
    options.budget = UINT64_C(16) << 20U;
    const bool done = build(&model, &error) == SFIT_OK &&
                      sfit_plan_create(model, &options, &plan, &error) == SFIT_OK &&
                      sfit_net_create(plan, NULL, &net, &error) == SFIT_OK &&
                      train(net, &error) == SFIT_OK &&
                      (argc < 2 || sfit_net_save(net, argv[1], NULL, &error) == SFIT_OK);
    if (!done) {
        fprintf(stderr, "%s\n", error.message);
    }
    sfit_net_destroy(net);
    sfit_plan_destroy(plan);
    sfit_model_destroy(model);
    return done ? 0 : 1;
}
