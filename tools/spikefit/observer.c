#include "observer.h"

#include "common/json.h"
#include "common/process.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_STEPS_BETWEEN 100
#define MOST_NAMED 3 /* at a time: one silent layer silences all that follow it */

sfit_status sfit_observer_open(sfit_observer *observer, const sfit_session *session,
                               sfit_error *error) {
    const size_t count = session->model.layers;
    observer->layers = calloc(count, sizeof *observer->layers);
    observer->firing_rates = calloc(count, sizeof *observer->firing_rates);
    observer->gradient_norms = calloc(count, sizeof *observer->gradient_norms);
    if (!observer->layers || !observer->firing_rates || !observer->gradient_norms) {
        return SFIT_TOOL_FAIL_MEMORY(error);
    }
    observer->layer_count = count;
    for (size_t i = 0; i < count; i++) {
        sfit_observed_layer *layer = &observer->layers[i];
        layer->info.struct_size = sizeof layer->info;
        (void)sfit_model_layer(session->job.model, i, &layer->info);
        json_t *name = sfit_json_text(layer->info.name);
        layer->key = json_dumps(name, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
        json_decref(name);
        if (!layer->key) {
            return SFIT_TOOL_FAIL_MEMORY(error);
        }
    }
    return SFIT_OK;
}

void sfit_observer_close(sfit_observer *observer) {
    for (size_t i = 0; i < observer->layer_count; i++) {
        free(observer->layers[i].key);
    }
    free(observer->layers);
    free(observer->firing_rates);
    free(observer->gradient_norms);
    *observer = (sfit_observer){0};
}

/* By default more often at first, when the rates move fastest. */
bool sfit_observer_is_due(const sfit_observer *observer, int64_t step) {
    if (observer->every != SFIT_OBSERVE_BY_DEFAULT) {
        return observer->every > 0 && (step == 1 || step % observer->every == 0);
    }
    const bool is_power_of_two = (step & (step - 1)) == 0;
    return step < DEFAULT_STEPS_BETWEEN ? is_power_of_two : step % DEFAULT_STEPS_BETWEEN == 0;
}

static void print_figures(const sfit_observer *observer, bool of_rates, FILE *stream) {
    const double *values = of_rates ? observer->firing_rates : observer->gradient_norms;
    const char *separator = "";
    fprintf(stream, ", \"%s\": {", of_rates ? "firing_rates" : "gradient_norms");
    for (size_t i = 0; i < observer->layer_count; i++) {
        const sfit_observed_layer *layer = &observer->layers[i];
        if (!(of_rates ? layer->info.spikes : layer->info.trained)) {
            continue;
        }
        if (isfinite(values[i])) {
            fprintf(stream, "%s%s: %.6g", separator, layer->key, values[i]);
        } else {
            fprintf(stream, "%s%s: null", separator, layer->key);
        }
        separator = ", ";
    }
    fputc('}', stream);
}

void sfit_observer_print(const sfit_observer *observer, FILE *stream) {
    print_figures(observer, true, stream);
    print_figures(observer, false, stream);
}

static bool is_silent(const sfit_observer *observer, size_t index) {
    return observer->layers[index].info.spikes && observer->firing_rates[index] < SFIT_SILENT_BELOW;
}

/* Returns false if nothing is wrong with the layer. */
static bool diagnose(const sfit_observer *observer, size_t index, bool expects_gradients,
                     sfit_error *finding) {
    const sfit_layer_info *layer = &observer->layers[index].info;
    const double rate = observer->firing_rates[index];
    if (is_silent(observer, index)) {
        sfit_tool_error(finding,
                        "is silent (firing rate %.2g); if it stays so, " SFIT_SILENT_ADVICE, rate);
    } else if (layer->spikes && rate > SFIT_SATURATED_ABOVE) {
        sfit_tool_error(finding, "is saturated (firing rate %.2g); " SFIT_SATURATED_ADVICE, rate);
    } else if (layer->trained && expects_gradients && observer->gradient_norms[index] == 0) {
        sfit_tool_error(finding,
                        "has a gradient of exactly zero, so it does not learn; look for inputs "
                        "that are all zero, and after it for a narrow surrogate or a dead relu");
    } else {
        return false;
    }
    return true;
}

static bool is_named(const sfit_layer_info *layer) {
    return layer->name[strspn(layer->name, "0123456789")] != '\0';
}

/* A layer that only has a number is placed by the last one before it that has a name. */
static sfit_error describe(const sfit_observer *observer, size_t index) {
    const sfit_layer_info *layer = &observer->layers[index].info;
    size_t named = index;
    while (named > 0 && !is_named(&observer->layers[named].info)) {
        named--;
    }
    const sfit_layer_info *landmark = &observer->layers[named].info;
    sfit_error text;
    if (named != index && is_named(landmark)) {
        sfit_tool_error(&text, "the %s after \"%s\" (layers.%s)", layer->type, landmark->name,
                        layer->name);
    } else {
        sfit_tool_error(&text, "layer \"%s\" (%s)", layer->name, layer->type);
    }
    return text;
}

void sfit_observer_warn(sfit_observer *observer, sfit_session *session, int64_t step, double loss) {
    /* A perfect fit or a silent layer is explanation enough for a gradient of zero. */
    bool expects_gradients = loss != 0;
    for (size_t i = 0; i < observer->layer_count; i++) {
        expects_gradients &= !is_silent(observer, i);
    }
    int found = 0;
    for (size_t i = 0; i < observer->layer_count; i++) {
        sfit_observed_layer *layer = &observer->layers[i];
        sfit_error finding;
        if (layer->has_warning || !diagnose(observer, i, expects_gradients, &finding)) {
            continue;
        }
        layer->has_warning = true;
        if (++found <= MOST_NAMED) {
            sfit_progress_clear(&session->progress);
            SFIT_RANKS_NOTE(&session->ranks, "warning: at step %" PRId64 ", %s %s", step,
                            describe(observer, i).message, finding.message);
        }
    }
    if (found > MOST_NAMED) {
        SFIT_RANKS_NOTE(&session->ranks,
                        "warning: and %d more after those; 'spikefit report' shows every layer",
                        found - MOST_NAMED);
    }
}
