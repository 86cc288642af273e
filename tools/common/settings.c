#include "common/settings.h"

#include "common/process.h"
#include "common/text.h"

#include <string.h>
#include <strings.h>

const char *sfit_settings_device_name(sfit_device device) {
    return sfit_text_device(device);
}

const char *sfit_settings_precision_name(sfit_precision precision) {
    return sfit_text_precision(precision);
}

static bool find_card(const char *name, sfit_card_info *card) {
    for (size_t i = 0; sfit_card(i, card); i++) {
        if (strcasecmp(name, card->name) == 0) {
            return true;
        }
    }
    return false;
}

static sfit_status parse_card(const char *text, void *field, sfit_error *error) {
    sfit_card_info card = SFIT_INIT(sfit_card_info);
    if (find_card(text, &card)) {
        *(const char **)field = card.name;
        return SFIT_OK;
    }
    sfit_tool_error(error, "unknown card '%s'; known are", text);
    for (size_t i = 0; sfit_card(i, &card); i++) {
        sfit_tool_error(error, "%s%s %s", error->message, i > 0 ? "," : "", card.name);
    }
    return SFIT_INVALID;
}

static sfit_status parse_budget(const char *text, void *field, sfit_error *error) {
    uint64_t *budget = field;
    if (strcasecmp(text, "min") == 0) {
        *budget = SFIT_BUDGET_MIN;
        return SFIT_OK;
    }
    SFIT_TOOL_TRY(sfit_size_parse(text, budget, error));
    if (*budget <= SFIT_BUDGET_MIN) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "nothing fits in '%s'; use 'min' for the smallest plan", text);
    }
    return SFIT_OK;
}

#define FIELD(name) .offset = offsetof(sfit_settings, name)

static const sfit_flag flags[] = {
    {"--budget", "SIZE",
     "all the memory to take on the device, such as 3GiB or 500MiB, or 'min' for the smallest "
     "plan (default: what is available)",
     SFIT_FLAG_CUSTOM, FIELD(budget), .parse = parse_budget},
    {"--batch", "N", "samples in a batch (default: 8)", SFIT_FLAG_INTEGER, FIELD(batch), .min = 1,
     .max = SFIT_MAX_BATCH},
    {"--timesteps", "T", "timesteps (default: the model's)", SFIT_FLAG_INTEGER, FIELD(timesteps),
     .min = 1, .max = SFIT_MAX_TIMESTEPS},
    {"--accumulate", "N", "batches to a step, as optimizer.accumulate (default: the model's, or 1)",
     SFIT_FLAG_INTEGER, FIELD(accumulate), .min = 1, .max = SFIT_MAX_ACCUMULATE},
    {"--truncate", "W",
     "truncated BPTT: no gradient crosses a multiple of W timesteps (default: the model's, or "
     "none)",
     SFIT_FLAG_INTEGER, FIELD(truncate), .min = 1, .max = SFIT_MAX_TIMESTEPS},
    {"--set", "KEY=VALUE", "override the model file, as in optimizer.lr=1e-4; may be repeated",
     SFIT_FLAG_LIST, FIELD(overrides)},
    {"--device", "auto|cpu|cuda", "auto, the default, takes a GPU if there is one",
     SFIT_FLAG_CHOICE, FIELD(device)},
    {"--card", "NAME", "plan for this GPU, such as v100-32gb (default: the one that is present)",
     SFIT_FLAG_CUSTOM, FIELD(card), .parse = parse_card},
    {"--precision", "fp32|bf16|fp16", "of activations and products (default: fp32)",
     SFIT_FLAG_CHOICE, FIELD(precision)},
    {"--tf32", NULL, "let a GPU round fp32 products to TF32", SFIT_FLAG_SWITCH, FIELD(tf32)},
    {"--threads", "N",
     "CPU threads (default: OMP_NUM_THREADS, or this rank's share of the physical cores; fewer if "
     "that makes the step fit)",
     SFIT_FLAG_INTEGER, FIELD(threads), .min = 1, .max = SFIT_MAX_THREADS},
    {"--ranks", "N",
     "processes that share the batch; 1 runs alone under any launcher (default: 1, or all that a "
     "launcher started)",
     SFIT_FLAG_INTEGER, FIELD(ranks), .min = 1, .max = SFIT_MAX_RANKS},
    {"--zero", "auto|0|1|2|3",
     "what the ranks share out: 1 moments, 2 gradients too, 3 weights too (default: the fastest "
     "that fits)",
     SFIT_FLAG_CHOICE, FIELD(zero)},
    {"--offload", NULL,
     "keep a GPU's optimizer moments on the host (default: if nothing else fits)", SFIT_FLAG_SWITCH,
     FIELD(offload)},
    {"--no-offload", NULL, "never do that", SFIT_FLAG_SWITCH, FIELD(no_offload)},
    {"--timeout", "SECONDS", "end the job this long after a rank stalls (default: 60)",
     SFIT_FLAG_NUMBER, FIELD(timeout), .min = 1, .max = 1000000},
    {0},
};

sfit_flag_group sfit_settings_flags(sfit_settings *settings) {
    return (sfit_flag_group){"Memory and device", flags, settings};
}
