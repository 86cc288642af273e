/* Plans a training step for a GPU, without one, and prints what was chosen.
 *
 *     cc plan.c $(pkg-config --cflags --libs spikefit) -o plan && ./plan vgg16.json 4GiB */
#include <spikefit.h>
#include <stdio.h>

static void print(const sfit_plan *plan) {
    sfit_block_info block = SFIT_INIT(sfit_block_info);
    for (size_t i = 0; sfit_plan_block(plan, i, &block); i++) {
        printf("%-12s %-16s holds %s\n", block.name, block.choice,
               sfit_size_format(block.kept_bytes).text);
    }
    sfit_plan_info info = SFIT_INIT(sfit_plan_info);
    sfit_plan_describe(plan, &info);
    printf("%s: %s, %.2f forward passes\n", info.fits ? "fits" : "does not fit",
           sfit_size_format(info.peak_bytes).text, info.forward_passes);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: plan MODEL BUDGET\n");
        return 2;
    }
    sfit_model *model = NULL;
    sfit_plan *plan = NULL;
    sfit_error error;
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.device = SFIT_DEVICE_CUDA;
    const bool done = sfit_size_parse(argv[2], &options.budget, &error) == SFIT_OK &&
                      sfit_model_load(argv[1], NULL, &model, &error) == SFIT_OK &&
                      sfit_plan_create(model, &options, &plan, &error) == SFIT_OK;
    if (done) {
        print(plan);
    } else {
        fprintf(stderr, "%s\n", error.message);
    }
    sfit_plan_destroy(plan);
    sfit_model_destroy(model);
    return done ? 0 : 1;
}
