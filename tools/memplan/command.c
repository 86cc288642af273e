#include "command.h"

#include "common/share.h"
#include "common/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>

/* One word that --budget reads back as exactly `budget`. */
static sfit_size_text budget_word(uint64_t budget) {
    if (budget == SFIT_BUDGET_MIN) {
        return (sfit_size_text){"min"};
    }
    sfit_size_text word = sfit_size_format(budget);
    uint64_t read_back = 0;
    if (sfit_size_parse(word.text, &read_back, NULL) != SFIT_OK || read_back != budget) {
        snprintf(word.text, sizeof word.text, "%" PRIu64 "B", budget);
    }
    return word;
}

__attribute__((format(printf, 4, 5))) static void add(sfit_resolved_flags *flags, bool given,
                                                      const char *reason, const char *format, ...) {
    sfit_resolved_flag *flag = &flags->items[flags->count++];
    flag->assumed = given ? NULL : reason;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(flag->text, sizeof flag->text, format, arguments);
    va_end(arguments);
}

/* Offloading that the planner fell back on gets no flag: --offload would make another plan. */
static void add_sharing(sfit_resolved_flags *flags, const sfit_job *job,
                        const sfit_plan_info *plan) {
    if (job->ranks > 1) {
        const bool by_speed = plan->fits && job->budget != SFIT_BUDGET_MIN;
        add(flags, true, NULL, "--ranks %" PRId32, job->ranks);
        add(flags, job->zero != SFIT_ZERO_AUTO,
            by_speed ? "the fastest stage that fits" : "the stage that takes least memory",
            "--zero %" PRId32, plan->zero_stage);
    }
    if (job->offload != SFIT_OFFLOAD_AUTO) {
        add(flags, true, NULL, "--%soffload", job->offload == SFIT_OFFLOAD_NEVER ? "no-" : "");
    }
}

static const char *why_threads(const sfit_job *job) {
    if (job->lowered_threads) {
        return "the most that fit in the budget";
    }
    if (sfit_share_threads_are_named()) {
        return "as OMP_NUM_THREADS says";
    }
    return job->ranks > 1 ? "a rank's share of the cores here" : "the cores available here";
}

sfit_resolved_flags sfit_command_flags(const sfit_settings *settings, const sfit_job *job,
                                       const sfit_plan_info *plan) {
    const bool gpu = job->device == SFIT_DEVICE_CUDA;
    sfit_resolved_flags flags = {0};
    const char *available = !gpu && job->ranks > 1
                                ? "a rank's share of what this machine has free now"
                                : "what the device has free now";
    add(&flags, settings->budget != 0,
        job->budget_source == SFIT_BUDGET_CARD ? "all of that card's memory" : available,
        "--budget %s", budget_word(job->budget).text);
    add(&flags, settings->batch != 0, "the default", "--batch %" PRId64, job->batch);
    if (settings->accumulate != 0) {
        add(&flags, true, NULL, "--accumulate %" PRId64, settings->accumulate);
    }
    add(&flags, settings->timesteps != 0, "the model's", "--timesteps %" PRId64, job->timesteps);
    if (settings->truncate != 0) {
        add(&flags, true, NULL, "--truncate %" PRId64, settings->truncate);
    }
    add(&flags, settings->device != SFIT_CHOOSE_AUTO || settings->card != NULL,
        gpu ? "this machine has a GPU" : "this machine has no GPU", "--device %s",
        sfit_settings_device_name(job->device));
    if (gpu) {
        add(&flags, settings->card != NULL,
            job->device_info.usable ? "the speeds that stand for this machine's GPU"
                                    : "the default, as there is no GPU here to ask",
            "--card %s", job->card);
    }
    if (job->precision != SFIT_PRECISION_FP32) {
        add(&flags, true, NULL, "--precision %s", sfit_settings_precision_name(job->precision));
    }
    if (job->tf32) {
        add(&flags, true, NULL, "--tf32");
    }
    add(&flags, settings->threads != 0, why_threads(job), "--threads %" PRId32, job->threads);
    add_sharing(&flags, job, plan);
    return flags;
}

char *sfit_command_train(const sfit_settings *settings, const sfit_job *job,
                         const sfit_plan_info *plan, const char *more) {
    char *command = NULL;
    size_t length = 0;
    FILE *stream = open_memstream(&command, &length);
    if (stream == NULL) {
        return NULL;
    }
    fprintf(stream, "spikefit train %s", settings->model[0] == '-' ? "./" : "");
    sfit_text_quote(stream, settings->model);
    fputs(" --data PATH --out DIR", stream);
    const sfit_resolved_flags flags = sfit_command_flags(settings, job, plan);
    for (size_t i = 0; i < flags.count; i++) {
        fprintf(stream, " %s", flags.items[i].text);
    }
    for (size_t i = 0; i < settings->overrides.count; i++) {
        fputs(" --set ", stream);
        sfit_text_quote(stream, settings->overrides.items[i]);
    }
    if (more != NULL) {
        fprintf(stream, " %s", more);
    }
    const bool failed = ferror(stream);
    if (fclose(stream) != 0 || failed) {
        free(command);
        return NULL;
    }
    return command;
}
