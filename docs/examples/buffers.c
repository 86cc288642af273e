/* Prints a plan's ops, and the address and the lifetime of each of its buffers.
 *
 *     cc buffers.c $(pkg-config --cflags --libs spikefit) -o buffers
 *     ./buffers three-layers.json */
#include <inttypes.h>
#include <spikefit.h>
#include <stdio.h>

static void print(const sfit_plan *plan) {
    sfit_op_info op = SFIT_INIT(sfit_op_info);
    sfit_block_info block = SFIT_INIT(sfit_block_info);
    for (size_t i = 0; sfit_plan_op(plan, i, &op); i++) {
        const char *name = sfit_plan_block(plan, op.block, &block) ? block.name : "";
        printf("op %2zu  %-8s %-5s %s\n", i, op.backward ? "backward" : "forward", name, op.name);
    }
    sfit_buffer_info buffer = SFIT_INIT(sfit_buffer_info);
    for (size_t i = 0; sfit_plan_buffer(plan, i, &buffer); i++) {
        printf("at %7" PRIu64 "  %7" PRIu64 " bytes  ops %2zu to %2zu  %s: %s\n", buffer.offset,
               buffer.bytes, buffer.first_op, buffer.last_op, buffer.owner, buffer.role);
    }
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: buffers MODEL\n");
        return 2;
    }
    sfit_model *model = NULL;
    sfit_plan *plan = NULL;
    sfit_error error;
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.device = SFIT_DEVICE_CPU;
    options.threads = 1;
    options.budget = UINT64_C(1) << 30U;
    const bool done = sfit_model_load(argv[1], NULL, &model, &error) == SFIT_OK &&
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
