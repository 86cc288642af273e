/* The budget and the card to plan with when the user names neither. */
#include "base/error.h"
#include "base/versioned.h"
#include "device/cuda/cards.h"
#include "report/report.h"

#include <ctype.h>
#include <fnmatch.h>
#include <string.h>

/* Whether `text` begins with a preset's name, its size and all punctuation aside. */
static bool begins_with_card(const char *text, const char *preset) {
    for (; *preset != '\0' && fnmatch("-*gb", preset, 0) != 0; preset++) {
        text += strspn(text, " -");
        if (*preset != '-' && tolower((unsigned char)*text++) != *preset) {
            return false;
        }
    }
    return !isdigit((unsigned char)*text);
}

/* "NVIDIA A100-SXM4-40GB" is of the family of "a100-80gb"; "NVIDIA L40S" is not of "l4"'s. */
static bool is_family_of(const char *preset, const char *gpu) {
    for (const char *word = gpu; *word != '\0'; word++) {
        if ((word == gpu || !isalpha((unsigned char)word[-1])) && begins_with_card(word, preset)) {
            return true;
        }
    }
    return false;
}

/* Among the presets of a GPU's family or, with no name, among those that have every precision. */
static const char *nearest_in_size(const char *gpu_name, uint64_t total_bytes) {
    const char *name = NULL;
    uint64_t least_gap = UINT64_MAX;
    sfit_card_info card = SFIT_INIT(sfit_card_info);
    for (size_t i = 0; sfit_card(i, &card); i++) {
        const uint64_t gap =
            card.bytes > total_bytes ? card.bytes - total_bytes : total_bytes - card.bytes;
        if ((gpu_name ? is_family_of(card.name, gpu_name) : card.has_bf16) && gap < least_gap) {
            name = card.name;
            least_gap = gap;
        }
    }
    return name;
}

/* An unknown GPU must not be planned as one without bf16: the back end refuses what it lacks. */
const char *sfit_card_nearest(const char *gpu_name, uint64_t total_bytes) {
    if (!gpu_name || gpu_name[0] == '\0') {
        const sfit_cuda_card *usual = NULL;
        return sfit_cuda_find_card(NULL, &usual, NULL) == SFIT_OK ? usual->name : NULL;
    }
    const char *relative = nearest_in_size(gpu_name, total_bytes);
    return relative ? relative : nearest_in_size(NULL, total_bytes);
}

sfit_status sfit_find_card(const char *name, sfit_card_info *card, sfit_error *error) {
    const sfit_cuda_card *found = NULL;
    SFIT_TRY(sfit_cuda_find_card(name, &found, error));
    *card = (sfit_card_info)SFIT_INIT(sfit_card_info);
    size_t index = 0;
    while (sfit_card(index, card) && strcmp(card->name, found->name) != 0) {
        index++;
    }
    return SFIT_OK;
}

/* To the hundredths that sfit_size_format prints, so that the figure can be given again. */
static uint64_t round_down(uint64_t bytes) {
    uint64_t unit = 1;
    while (bytes / unit >= 1024) {
        unit *= 1024;
    }
    const uint64_t hundredths = (bytes % unit * 100 + 99) / unit;
    return unit == 1 ? bytes : bytes / unit * unit + hundredths * unit / 100;
}

static sfit_status find_memory(const sfit_budget_options *options, uint64_t *bytes,
                               sfit_error *error) {
    *bytes = options->free_bytes;
    if (options->card) {
        sfit_card_info card;
        SFIT_TRY(sfit_find_card(options->card, &card, error));
        *bytes = card.bytes;
    } else if (*bytes == 0) {
        sfit_device_info device = SFIT_INIT(sfit_device_info);
        sfit_device_describe(options->device, &device);
        if (!device.usable) {
            return SFIT_FAIL(error, SFIT_UNSUPPORTED, "cannot ask the device what is free: %s",
                             device.problem);
        }
        *bytes = device.available_bytes;
    }
    return SFIT_OK;
}

sfit_status sfit_default_budget(const sfit_budget_options *options, uint64_t *budget,
                                sfit_error *error) {
    sfit_budget_options known;
    sfit_versioned_read(&known, sizeof known, options);
    if (!budget || known.sharers < 0) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "sfit_default_budget needs a place for the budget, and `sharers` cannot "
                         "be negative");
    }
    uint64_t bytes = 0;
    SFIT_TRY(find_memory(&known, &bytes, error));
    bytes /= known.sharers ? (uint64_t)known.sharers : 1;
    if (bytes <= known.spare_bytes || bytes - known.spare_bytes <= SFIT_BUDGET_MIN) {
        return SFIT_FAIL(error, SFIT_DOES_NOT_FIT,
                         "no memory is left for a budget: %s is free, and %s is set aside",
                         sfit_size_format(bytes).text, sfit_size_format(known.spare_bytes).text);
    }
    *budget = round_down(bytes - known.spare_bytes);
    return SFIT_OK;
}
