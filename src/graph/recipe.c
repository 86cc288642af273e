/* The "schedule" and "augment" sections. */
#include "base/error.h"
#include "graph/reader.h"

#include <math.h>

sfit_status sfit_read_schedule(sfit_model *model, json_t *section, sfit_error *error) {
    static const char *const types[] = {[SFIT_DECAY_NONE] = "constant",
                                        [SFIT_DECAY_COSINE] = "cosine",
                                        [SFIT_DECAY_STEP] = "step",
                                        NULL};
    static const char *const units[] = {"epoch", "step", NULL};
    sfit_rate_schedule *schedule = &model->schedule;
    sfit_fields fields = sfit_fields_of(section, error);
    schedule->decay = (sfit_decay)sfit_field_choice(&fields, "type", types);
    SFIT_TRY(fields.status);

    schedule->in_epochs = sfit_field_choice(&fields, "unit", units) == 0;
    schedule->warmup = sfit_field_number(&fields, "warmup", SFIT_NOT_NEGATIVE, 0);
    if (schedule->decay == SFIT_DECAY_COSINE) {
        schedule->length = sfit_field_number(&fields, "length", SFIT_POSITIVE, 0);
        schedule->min_lr = sfit_field_number(&fields, "min_lr", SFIT_NOT_NEGATIVE, 0);
        if (schedule->length > 0 && schedule->length <= schedule->warmup) {
            sfit_field_reject(&fields, "length", "more than the warm-up, which it includes");
        }
    } else if (schedule->decay == SFIT_DECAY_STEP) {
        sfit_field_require(&fields, "step_size");
        schedule->step_size = sfit_field_number(&fields, "step_size", SFIT_POSITIVE, 1);
        schedule->gamma = sfit_field_number(&fields, "gamma", SFIT_ZERO_TO_ONE, 0.1);
    }
    return sfit_fields_finish(&fields);
}

double sfit_model_learning_rate(const sfit_model *model, int64_t step, int64_t epoch_steps,
                                int64_t total_steps) {
    const sfit_rate_schedule *s = &model->schedule;
    const double lr = model->optimizer.lr;
    const double unit = s->in_epochs ? (double)sfit_max(epoch_steps, 1) : 1;
    const double warmup = round(s->warmup * unit);
    const double at = (double)step;
    if (at < warmup) {
        return lr * (at + 1) / warmup;
    }
    if (s->decay == SFIT_DECAY_STEP) {
        return lr * pow(s->gamma, floor(at / fmax(round(s->step_size * unit), 1)));
    }
    if (s->decay == SFIT_DECAY_COSINE) {
        const double length = s->length > 0 ? round(s->length * unit) : (double)total_steps;
        const double done = fmin((at - warmup) / fmax(length - warmup, 1), 1);
        return s->min_lr + (lr - s->min_lr) * (1 + cos(M_PI * done)) / 2;
    }
    return lr;
}

static void read_interval(sfit_fields *fields, const char *key, sfit_bounds range,
                          double interval[2]) {
    sfit_field_numbers(fields, key, range, interval);
    if (interval[0] > interval[1]) {
        sfit_field_reject(fields, key, "[least, most]");
    }
}

/* `true` stands for torchvision's defaults. */
static sfit_status read_crop(json_t *section, sfit_augmentation *a, sfit_error *error) {
    const sfit_bounds areas = {0, 1, true, false, "a number above 0 and at most 1"};
    sfit_fields fields = sfit_fields_of(json_is_true(section) ? NULL : section, error);
    *a = (sfit_augmentation){{0.08, 1}, {3.0 / 4, 4.0 / 3}, a->flip, a->shift};
    read_interval(&fields, "scale", areas, a->crop_scale);
    read_interval(&fields, "ratio", SFIT_POSITIVE, a->crop_ratio);
    const sfit_status status = sfit_fields_finish(&fields);
    if (status != SFIT_OK) {
        sfit_error_prefix(error, "crop");
    }
    return status;
}

sfit_status sfit_read_augmentation(sfit_model *model, json_t *section, sfit_error *error) {
    const sfit_frame input = model->input.frame;
    sfit_augmentation *a = &model->augmentation;
    sfit_fields fields = sfit_fields_of(section, error);
    json_t *crop = sfit_field(&fields, "crop");
    const json_t *flip = sfit_field(&fields, "flip");
    a->flip = json_is_boolean(flip) ? 0.5 * json_is_true(flip)
                                    : sfit_field_number(&fields, "flip", SFIT_ZERO_TO_ONE, 0);
    a->shift =
        sfit_field_int(&fields, "shift", 0, (int32_t)sfit_max(input.height, input.width) - 1, 0);
    if (sfit_frame_rank(input) < 3 && json_object_size(section) > 0) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "needs an input of shape [channels, height, width], not %s",
                         sfit_frame_format(input).text);
    }
    SFIT_TRY(sfit_fields_finish(&fields));
    return crop && !json_is_false(crop) && !json_is_null(crop) ? read_crop(crop, a, error)
                                                               : SFIT_OK;
}
