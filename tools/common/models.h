/* The MODEL operand: a model file, the name of an installed model, or a run's folder or weights. */
#ifndef SFIT_COMMON_MODELS_H
#define SFIT_COMMON_MODELS_H

#include "spikefit.h"

/* The names in a run's folder that matter here. */
#define SFIT_RUN_WEIGHTS "model.safetensors"
#define SFIT_RUN_BEST "best.safetensors"
#define SFIT_RUN_SETTINGS "run.json"

typedef enum sfit_model_source {
    SFIT_MODEL_NOWHERE,
    SFIT_MODEL_FILE,
    SFIT_MODEL_INSTALLED,
    SFIT_MODEL_RUN /* a folder or a weights file */
} sfit_model_source;

/* A file of that name comes before an installed model; a folder of that name does not. */
sfit_model_source sfit_models_source(const char *operand);
sfit_status sfit_models_open(const char *operand, const char *const *overrides, sfit_model **model,
                             sfit_error *error);

/* The model that a run's folder or weights file records, with the timesteps that it ran for.
 * `*model` is NULL if it records none. */
sfit_status sfit_models_of_run(const char *path, const char *const *overrides, sfit_model **model,
                               sfit_error *error);

/* With a log that prints the warnings of all that is made from the model. */
sfit_model_options sfit_models_options(const char *const *overrides);

/* An sfit_remark_callback that prints on standard error. Its context is NULL, or a text that says
 * what the line is about. */
void sfit_models_print_remark(void *subject, sfit_log_level level, const char *line);

#endif
