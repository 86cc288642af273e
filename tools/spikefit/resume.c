#include "resume.h"

#include "common/models.h"
#include "common/process.h"
#include "results.h"
#include "split.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* ---- The state, which is part of the checkpoint's format ------------------------------------ */

/* What must not change, each under the name of its flag. */
static json_t *encode_flags(const sfit_session *session) {
    return json_pack("{sI sI sI sb sb}", "--batch", (json_int_t)session->job.batch, "--timesteps",
                     (json_int_t)session->job.timesteps, "--seed", (json_int_t)session->seed,
                     "--no-shuffle", session->no_shuffle, "--crop-time", session->crop_time);
}

/* What a plan depends on, beside the model, its budget and its stage. */
static json_t *encode_machine(const sfit_session *session) {
    const sfit_job *job = &session->job;
    return json_pack("{ss so ss sb si si}", "device", sfit_settings_device_name(job->device),
                     "card", sfit_json_text(job->card), "precision",
                     sfit_settings_precision_name(job->precision), "tf32", job->tf32, "threads",
                     job->threads, "ranks", session->ranks.count);
}

static json_t *encode_scores(const sfit_scores *scores) {
    return json_pack("[IIfIfo]", (json_int_t)scores->samples, (json_int_t)scores->correct,
                     scores->loss_sum, (json_int_t)scores->answers, scores->weight,
                     scores->has_iou ? json_real(scores->mean_iou) : json_null());
}

char *sfit_resume_encode(const sfit_session *session, const sfit_standing *standing) {
    const sfit_plan_info *planned = &session->planned;
    json_t *state = json_pack(
        "{so ss so so s{sI si sI sI} sI sI so so}", "flags", encode_flags(session), "data",
        session->fingerprint.text, "classes", sfit_json_texts(sfit_session_classes(session)),
        "machine", encode_machine(session), "plan", "budget", (json_int_t)session->job.budget,
        "zero", planned->zero_stage, "arena", (json_int_t)planned->arena_bytes, "ops",
        (json_int_t)planned->ops, "epochs", (json_int_t)standing->epochs, "position",
        (json_int_t)standing->position, "training", encode_scores(&standing->training),
        "validation", encode_scores(&standing->validation));
    /* A checkpoint may lack these, and they then read as 0. */
    json_t *recipe =
        json_pack("{sI sf sI sI so sI}", "data_rules", (json_int_t)session->data.rules, "val_split",
                  session->split.fraction, "split_seed", (json_int_t)session->split.seed,
                  "best_epoch", (json_int_t)standing->best_epoch, "best",
                  encode_scores(&standing->best), "total_steps", (json_int_t)standing->total_steps);
    state = sfit_json_merge(state, recipe);
    char *text = json_dumps(state, JSON_COMPACT);
    json_decref(state);
    return text;
}

static int64_t integer_at(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static sfit_scores scores_at(const json_t *object, const char *key, const sfit_session *session) {
    const json_t *sums = json_object_get(object, key);
    /* Older checkpoints end after the loss's sum. Each sample was then one answer, of weight 1. */
    const bool is_short = json_array_size(sums) <= 3;
    return (sfit_scores){.samples = json_integer_value(json_array_get(sums, 0)),
                         .correct = json_integer_value(json_array_get(sums, 1)),
                         .loss_sum = json_number_value(json_array_get(sums, 2)),
                         .answers = json_integer_value(json_array_get(sums, is_short ? 0 : 3)),
                         .weight = json_number_value(json_array_get(sums, is_short ? 0 : 4)),
                         .mean_iou = json_number_value(json_array_get(sums, 5)),
                         .has_accuracy = session->has_accuracy,
                         .has_iou = json_is_number(json_array_get(sums, 5))};
}

/* ---- Finding the checkpoint ----------------------------------------------------------------- */

static sfit_status open_sound(sfit_resume *resume, const sfit_ranks *ranks,
                              const sfit_run_folder *folder, sfit_error *error) {
    const sfit_checkpoint_options options = {.struct_size = sizeof options, .world = ranks->world};
    resume->path = folder->checkpoint;
    sfit_status status = sfit_checkpoint_open(resume->path, &options, &resume->checkpoint, error);
    if (status != SFIT_INVALID) {
        return status;
    }
    const sfit_error damage = *error;
    resume->newest_is_damaged = true;
    resume->path = folder->previous;
    status = sfit_checkpoint_open(resume->path, &options, &resume->checkpoint, error);
    if (status == SFIT_OK) {
        SFIT_RANKS_NOTE(ranks, "warning: %s; using the checkpoint before it", damage.message);
    } else if (status == SFIT_INVALID) {
        sfit_tool_error(error, "no checkpoint can be used (%s; %s); --overwrite starts again%s",
                        damage.message, error->message,
                        ranks->count > 1 ? ". Every rank must be able to read --out" : "");
    }
    return status;
}

static sfit_status check_flags(const sfit_resume *resume, json_t *ours, sfit_error *error) {
    const char *flag = NULL;
    json_t *value = NULL;
    json_object_foreach(ours, flag, value) {
        const json_t *saved = json_object_get(json_object_get(resume->saved, "flags"), flag);
        if (json_is_true(value) != json_is_true(saved)) {
            return SFIT_TOOL_FAIL(error, SFIT_INVALID, "%s was saved %s %s", resume->path,
                                  json_is_true(saved) ? "with" : "without", flag);
        }
        if (json_integer_value(value) != json_integer_value(saved)) {
            return SFIT_TOOL_FAIL(error, SFIT_INVALID, "%s was saved with %s %lld, not %lld",
                                  resume->path, flag, json_integer_value(saved),
                                  json_integer_value(value));
        }
    }
    return ours ? SFIT_OK : SFIT_TOOL_FAIL_MEMORY(error);
}

static sfit_status check_same_run(const sfit_resume *resume, const sfit_session *session,
                                  sfit_error *error) {
    const char *data = json_string_value(json_object_get(resume->saved, "data"));
    if (!data) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "%s was not saved by 'spikefit train'",
                              resume->path);
    }
    SFIT_TOOL_TRY(sfit_checkpoint_check(resume->checkpoint, session->job.model, error));
    sfit_fingerprint fingerprint = {""};
    snprintf(fingerprint.text, sizeof fingerprint.text, "%s", data);
    if (!sfit_fingerprints_match(&fingerprint, &session->fingerprint)) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "%s was saved with other data than %s holds",
                              resume->path, session->data_path);
    }
    json_t *flags = encode_flags(session);
    const sfit_status status = check_flags(resume, flags, error);
    json_decref(flags);
    return status;
}

/* Whether run.json has the same MODEL and overrides as the command line. */
static bool is_same_request(const sfit_settings *settings, const char *path) {
    json_t *saved = json_load_file(path, 0, NULL);
    json_t *model = sfit_json_text(settings->model);
    json_t *overrides = sfit_json_texts(settings->overrides.items);
    const bool same = json_equal(model, json_object_get(saved, "model")) &&
                      json_equal(overrides, json_object_get(saved, "set"));
    json_decref(overrides);
    json_decref(model);
    json_decref(saved);
    return same;
}

/* An installed model may change from one release to the next, and the user cannot undo that. */
static sfit_status keep_installed_model(const char *json, const sfit_run_folder *folder,
                                        sfit_session *session, sfit_error *error) {
    const sfit_settings *settings = &session->settings;
    sfit_job *job = &session->job;
    if (sfit_models_source(settings->model) != SFIT_MODEL_INSTALLED ||
        strcmp(json, session->model.json) == 0 || !is_same_request(settings, folder->settings)) {
        return SFIT_OK;
    }
    sfit_model *kept = NULL;
    sfit_model_info info = SFIT_INIT(sfit_model_info);
    const sfit_model_options options = sfit_models_options(NULL);
    SFIT_TOOL_TRY(sfit_model_parse(json, strlen(json), &options, &kept, error));
    sfit_model_describe(kept, &info);
    if (info.accumulate != session->model.accumulate || info.truncate != session->model.truncate) {
        sfit_model_destroy(kept); /* their flags are not among the overrides in run.json */
        return SFIT_OK;
    }
    sfit_status status = SFIT_OK;
    if (session->ranks.is_first) {
        sfit_process_note("warning: the installed %s has changed since this run began; the run "
                          "goes on with the one that it had",
                          settings->model);
        status = sfit_model_compare(kept, job->model, 0, sfit_models_print_remark,
                                    (void *)settings->model, error);
    }
    sfit_model_destroy(job->model);
    job->model = kept;
    job->timesteps = settings->timesteps != 0 ? settings->timesteps : info.timesteps;
    session->model = info;
    return status;
}

/* A run's weights write its --timesteps into their model, and its checkpoint does not. So where the
 * run itself is MODEL, the model gets the checkpoint's back. The job keeps the timesteps that it
 * runs for, and they are checked as the flag. */
static sfit_status keep_own_timesteps(const char *json, sfit_session *session, sfit_error *error) {
    json_t *saved = json_loads(json, 0, NULL);
    char *value = json_dumps(json_object_get(saved, "timesteps"), JSON_ENCODE_ANY);
    char timesteps[64];
    snprintf(timesteps, sizeof timesteps, "timesteps=%s", value ? value : "");
    free(value);
    json_decref(saved);
    const char *const overrides[] = {timesteps, NULL};
    const sfit_model_options options = sfit_models_options(overrides);
    sfit_model *kept = NULL;
    SFIT_TOOL_TRY(
        sfit_model_parse(session->model.json, strlen(session->model.json), &options, &kept, error));
    sfit_model_destroy(session->job.model);
    session->job.model = kept;
    sfit_model_describe(kept, &session->model);
    return SFIT_OK;
}

sfit_status sfit_resume_find(sfit_resume *resume, sfit_session *session,
                             const sfit_run_folder *folder, sfit_error *error) {
    uint64_t any = folder->resume && folder->has_checkpoint;
    SFIT_TOOL_TRY(sfit_ranks_most(&session->ranks, &any, "looking for a checkpoint", error));
    if (!any) {
        return SFIT_OK;
    }
    SFIT_TOOL_TRY(open_sound(resume, &session->ranks, folder, error));
    sfit_checkpoint_info info = SFIT_INIT(sfit_checkpoint_info);
    sfit_checkpoint_describe(resume->checkpoint, &info);
    resume->saved = json_loads(info.state, 0, NULL);
    const json_t *rules = json_object_get(resume->saved, "data_rules");
    session->data_rules = rules ? json_integer_value(rules) : SFIT_DATA_RULES_0_1_0;
    const sfit_status status = sfit_models_source(session->settings.model) == SFIT_MODEL_RUN
                                   ? keep_own_timesteps(info.model, session, error)
                                   : keep_installed_model(info.model, folder, session, error);
    return sfit_world_settle(session->ranks.world, status, "taking the checkpoint's model", error);
}

sfit_status sfit_resume_check(const sfit_resume *resume, const sfit_session *session,
                              const sfit_run_folder *folder, sfit_standing *standing,
                              sfit_error *error) {
    if (!resume->checkpoint) {
        return SFIT_OK;
    }
    sfit_checkpoint_info info = SFIT_INIT(sfit_checkpoint_info);
    sfit_checkpoint_describe(resume->checkpoint, &info);
    const sfit_status status = check_same_run(resume, session, error);
    if (status != SFIT_OK) {
        return SFIT_TOOL_FAIL(error, status,
                              "cannot resume: %s; undo the change, or start a run in another --out "
                              "with --weights %s",
                              error->message, folder->weights);
    }
    const json_t *saved = resume->saved;
    *standing = (sfit_standing){info.steps,
                                integer_at(saved, "epochs"),
                                integer_at(saved, "position"),
                                scores_at(saved, "training", session),
                                scores_at(saved, "validation", session),
                                integer_at(saved, "best_epoch"),
                                scores_at(saved, "best", session),
                                integer_at(saved, "total_steps")};
    SFIT_RANKS_NOTE(&session->ranks, "resuming after step %" PRId64 " from %s", info.steps,
                    resume->path);
    return SFIT_OK;
}

/* ---- The plan and the net ------------------------------------------------------------------- */

/* Whether `budget` gives the saved plan, and that fits in the budget that is `asked` for now. */
static sfit_status try_budget(const json_t *plan, uint64_t budget, uint64_t asked,
                              sfit_session *session, bool *reused, sfit_error *error) {
    session->job.budget = budget;
    SFIT_TOOL_TRY(sfit_session_try_plan(session, (sfit_plan_options){0}, error));
    const sfit_plan_info *planned = &session->planned;
    *reused = planned->fits && (budget == asked || planned->peak_bytes <= asked) &&
              planned->arena_bytes == (uint64_t)integer_at(plan, "arena") &&
              planned->ops == (size_t)integer_at(plan, "ops");
    return SFIT_OK;
}

/* The planner is deterministic, so the budget and stage of that time give the plan of that time.
 * A smaller budget is tried first, since a GPU holds what it measures against the budget too. */
static sfit_status replan(const json_t *saved, sfit_session *session, bool *reused,
                          sfit_error *error) {
    sfit_job *job = &session->job;
    const sfit_job asked = *job;
    const json_t *plan = json_object_get(saved, "plan");
    const uint64_t budget = (uint64_t)integer_at(plan, "budget");
    job->zero = (sfit_zero)(SFIT_ZERO_0 + integer_at(plan, "zero"));
    json_t *machine = encode_machine(session);
    const bool alike = json_equal(machine, json_object_get(saved, "machine")) &&
                       (asked.zero == SFIT_ZERO_AUTO || asked.zero == job->zero || job->ranks == 1);
    json_decref(machine);
    if (alike && asked.budget < budget) {
        SFIT_TOOL_TRY(try_budget(plan, asked.budget, asked.budget, session, reused, error));
    }
    if (alike && !*reused) {
        SFIT_TOOL_TRY(try_budget(plan, budget, asked.budget, session, reused, error));
    }
    if (!*reused) {
        *job = asked;
    }
    return SFIT_OK;
}

sfit_status sfit_resume_plan(const sfit_resume *resume, sfit_session *session, sfit_error *error) {
    bool reused = false;
    SFIT_TOOL_TRY(resume->checkpoint ? replan(resume->saved, session, &reused, error) : SFIT_OK);
    if (reused) {
        SFIT_RANKS_NOTE(&session->ranks, "the run's own plan still fits, and is kept");
        sfit_session_announce_plan(session);
        return SFIT_OK;
    }
    if (resume->checkpoint) {
        SFIT_RANKS_NOTE(&session->ranks,
                        "planning anew for this set-up; sums may round differently");
    }
    return sfit_session_plan(session, (sfit_plan_options){0}, error);
}

/* They may have come from initial weights, which need not exist any more. */
static sfit_status restore_classes(const json_t *saved, sfit_session *session, sfit_error *error) {
    const json_t *classes = json_object_get(saved, "classes");
    const char **names = calloc(json_array_size(classes) + 1, sizeof *names);
    if (!names) {
        return SFIT_TOOL_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < json_array_size(classes); i++) {
        names[i] = json_string_value(json_array_get(classes, i));
    }
    const sfit_status status = sfit_session_name_classes(session, names, error);
    free((void *)names);
    return status;
}

sfit_status sfit_resume_allocate(const sfit_resume *resume, sfit_session *session, double val_split,
                                 sfit_error *error) {
    if (!resume->checkpoint) {
        SFIT_TOOL_TRY(sfit_session_allocate(session, error));
        SFIT_TOOL_TRY(sfit_split_for_training(session, val_split, error));
        return sfit_session_name_classes(session, sfit_net_classes(session->net), error);
    }
    const double fraction = json_number_value(json_object_get(resume->saved, "val_split"));
    const uint64_t seed = (uint64_t)integer_at(resume->saved, "split_seed");
    if (val_split != SFIT_SPLIT_NOT_GIVEN && val_split != fraction) {
        return SFIT_TOOL_FAIL(
            error, SFIT_INVALID,
            "cannot resume: %s was saved with --val-split %g, not %g; undo the change",
            resume->path, fraction, val_split);
    }
    SFIT_TOOL_TRY(sfit_session_create_net(session, error));
    SFIT_TOOL_TRY(sfit_net_restore(session->net, resume->checkpoint, error));
    SFIT_TOOL_TRY(sfit_session_split(session, fraction, seed, error));
    return restore_classes(resume->saved, session, error);
}

void sfit_resume_close(sfit_resume *resume) {
    sfit_checkpoint_destroy(resume->checkpoint);
    json_decref(resume->saved);
    *resume = (sfit_resume){0};
}
