#include "weights/choice.h"

#include "base/error.h"
#include "data/names.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TOP "."
#define PARALLEL_PREFIX "module." /* DataParallel's and DistributedDataParallel's */
#define MOST_LISTED 8

typedef struct prefix {
    const char *text; /* not ended by a zero */
    size_t length;    /* with its last dot */
} prefix;

/* One of the file's tensors whose name, after a prefix, is that of one of the model's. */
typedef struct match {
    prefix prefix;
    size_t weight;
    bool fits;
} match;

/* The matches of one prefix. */
typedef struct group {
    const match *begin, *end;
} group;

typedef struct chooser {
    const sfit_weights *weights;
    const char *key;
    size_t key_length;               /* without a last dot */
    sfit_model_tensor_spec *tensors; /* the model's, by name */
    size_t tensor_count;
    match *matches; /* by prefix */
    size_t count, capacity;
    bool *is_claimed; /* by the chosen prefix, for each of the file's tensors */
} chooser;

bool sfit_weight_fits(const sfit_weight *weight, const sfit_model_tensor_spec *tensor) {
    const sfit_stored_shape wanted = sfit_stored_shape_of(&tensor->shape);
    const sfit_stored_tensor *stored = &weight->stored;
    if (stored->shape.rank > SFIT_MAX_RANK) { /* a parameter such as [T, 1, 1, 1, 1] */
        const sfit_stored_shape ours = sfit_stored_squeeze(&wanted);
        const sfit_stored_shape theirs = sfit_stored_squeeze(&stored->shape);
        return wanted.rank == SFIT_MAX_RANK && sfit_stored_shape_equal(&ours, &theirs);
    }
    return (wanted.rank == 0 && stored->shape.rank == 1 && stored->elements == 1) ||
           sfit_stored_shape_equal(&wanted, &stored->shape);
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const sfit_model_tensor_spec *)left)->name,
                  ((const sfit_model_tensor_spec *)right)->name);
}

static int by_prefix(const void *left, const void *right) {
    const prefix a = ((const match *)left)->prefix;
    const prefix b = ((const match *)right)->prefix;
    return a.length != b.length ? (a.length > b.length) - (a.length < b.length)
                                : memcmp(a.text, b.text, a.length);
}

static bool lies_under(const char *name, prefix p) {
    return strncmp(name, p.text, p.length) == 0;
}

static sfit_status find_matches(chooser *self, sfit_error *error) {
    for (size_t i = 0; i < self->weights->count; i++) {
        const sfit_weight *weight = &self->weights->tensors[i];
        const char *name = weight->stored.name;
        for (size_t at = 0; name[at] != '\0'; at++) {
            const sfit_model_tensor_spec wanted = {.name = (char *)name + at};
            const sfit_model_tensor_spec *tensor =
                at == 0 || name[at - 1] == '.'
                    ? bsearch(&wanted, self->tensors, self->tensor_count, sizeof wanted, by_name)
                    : NULL;
            if (!tensor) {
                continue;
            }
            match *matches = sfit_make_room(self->weights->hooks, self->matches, &self->capacity,
                                            self->count + 1, sizeof *matches);
            if (!matches) {
                return SFIT_FAIL_MEMORY(error);
            }
            self->matches = matches;
            matches[self->count++] = (match){{name, at}, i, sfit_weight_fits(weight, tensor)};
        }
    }
    if (self->count > 1) {
        qsort(self->matches, self->count, sizeof *self->matches, by_prefix);
    }
    return SFIT_OK;
}

/* Start from {0}. */
static bool next_group(const chooser *self, group *g) {
    g->begin = g->end ? g->end : self->matches;
    for (g->end = g->begin; self->count > 0 && g->end < self->matches + self->count &&
                            by_prefix(g->begin, g->end) == 0;) {
        g->end++;
    }
    return g->end != g->begin;
}

/* Of the tensors that are not claimed yet. */
static size_t count_fitting(const chooser *self, group g) {
    size_t count = 0;
    for (const match *m = g.begin; m != g.end; m++) {
        count += m->fits && !self->is_claimed[m->weight];
    }
    return count;
}

static bool is_under_key(const chooser *self, prefix p) {
    return self->key_length == 0 ||
           (p.length > self->key_length && p.text[self->key_length] == '.' &&
            strncmp(p.text, self->key, self->key_length) == 0);
}

static bool is_key(const chooser *self, prefix p) {
    return self->key && is_under_key(self, p) &&
           p.length == self->key_length + (self->key_length > 0);
}

/* A name counts once, and twice with the right shape. Of equals the shortest prefix wins. */
static group find_best(const chooser *self) {
    group best = {0};
    size_t best_score = 0;
    for (group g = {0}; next_group(self, &g);) {
        const size_t score = (size_t)(g.end - g.begin) + count_fitting(self, g);
        if (is_key(self, g.begin->prefix)) {
            return g;
        }
        if (is_under_key(self, g.begin->prefix) && score > best_score) {
            best = g;
            best_score = score;
        }
    }
    return best;
}

static void show(prefix p, char *text, size_t size) {
    (void)snprintf(text, size, "%.*s", p.length ? (int)p.length - 1 : 1, p.length ? p.text : TOP);
}

typedef struct list {
    size_t count;
    char text[640];
} list;

static void add_to(list *l, prefix p) {
    char name[sizeof l->text / MOST_LISTED - 8];
    show(p, name, sizeof name);
    const size_t used = strlen(l->text);
    if (++l->count <= MOST_LISTED) {
        (void)snprintf(l->text + used, sizeof l->text - used, "%s\"%s\"", used ? ", " : "", name);
    } else if (l->count == MOST_LISTED + 1) {
        (void)snprintf(l->text + used, sizeof l->text - used, " ...");
    }
}

static sfit_status fail_no_key(const chooser *self, sfit_error *error) {
    list places = {0};
    for (group g = {0}; next_group(self, &g);) {
        add_to(&places, g.begin->prefix);
    }
    return SFIT_FAIL(error, SFIT_INVALID,
                     "it has none of the model's tensors under the key \"%.200s\"%s%s", self->key,
                     places.count ? "; it has some under " : "", places.text);
}

/* With nothing to go by, so that messages still show the names as the model would have them. */
static prefix common_wrapper(const sfit_weights *weights) {
    prefix p = {weights->count > 0 ? weights->tensors[0].stored.name : "", 0};
    for (size_t step = strlen(PARALLEL_PREFIX); weights->count > 0; p.length += step) {
        for (size_t i = 0; i < weights->count; i++) {
            if (strncmp(weights->tensors[i].stored.name + p.length, PARALLEL_PREFIX, step) != 0) {
                return p;
            }
        }
    }
    return p;
}

/* Sets the names of the tensors under `p`, or leaves them out. */
static void assign(const chooser *self, prefix p, bool is_taken, sfit_tensor_choice *choice) {
    for (size_t i = 0; i < self->weights->count; i++) {
        const char *name = self->weights->tensors[i].stored.name;
        if (lies_under(name, p) && (is_taken || !self->is_claimed[i])) {
            choice->names[i] = is_taken ? name + p.length : NULL;
        }
    }
}

/* A rival has more than half as much of the model as the best, in other tensors. */
static sfit_status choose(chooser *self, sfit_tensor_choice *choice, sfit_error *error) {
    SFIT_TRY(find_matches(self, error));
    const group best = find_best(self);
    if (!best.begin && self->key_length > 0) {
        return fail_no_key(self, error);
    }
    const prefix chosen = best.begin ? best.begin->prefix : common_wrapper(self->weights);
    const size_t fitting = count_fitting(self, best);
    for (const match *m = best.begin; m != best.end; m++) {
        self->is_claimed[m->weight] = true;
    }
    show(chosen, choice->prefix, sizeof choice->prefix);
    assign(self, chosen, true, choice);
    list choices = {0};
    add_to(&choices, chosen);
    for (group g = {0}; next_group(self, &g);) {
        const prefix other = g.begin->prefix;
        if (!is_under_key(self, other) || 2 * count_fitting(self, g) <= fitting) {
            continue;
        }
        if (is_key(self, chosen)) {
            assign(self, other, false, choice);
        } else {
            add_to(&choices, other);
        }
    }
    if (choices.count > 1) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "it holds weights for this model under %zu keys: %s; choose one with "
                         "--weights-key (in C, sfit_load_options.key)",
                         choices.count, choices.text);
    }
    return SFIT_OK;
}

sfit_status sfit_weights_choose(const sfit_weights *weights, const sfit_model *model,
                                const char *key, sfit_tensor_choice *choice, sfit_error *error) {
    const sfit_hooks *hooks = weights->hooks;
    chooser self = {
        .weights = weights,
        .key = key,
        .key_length = key ? strlen(key) : 0,
        .tensors = sfit_allocate(hooks, model->tensor_count, sizeof *self.tensors),
        .tensor_count = model->tensor_count,
        .is_claimed = sfit_allocate(hooks, weights->count, sizeof *self.is_claimed),
    };
    self.key_length -= self.key_length > 0 && key[self.key_length - 1] == '.';
    *choice = (sfit_tensor_choice){
        .names = (const char **)sfit_allocate(hooks, weights->count, sizeof *choice->names)};
    sfit_status status = SFIT_OK;
    if (self.tensors && self.is_claimed && choice->names) {
        memcpy(self.tensors, model->tensors, model->tensor_count * sizeof *self.tensors);
        qsort(self.tensors, self.tensor_count, sizeof *self.tensors, by_name);
        status = choose(&self, choice, error);
    } else {
        status = SFIT_FAIL_MEMORY(error);
    }
    sfit_release(self.tensors);
    sfit_release(self.matches);
    sfit_release(self.is_claimed);
    return status;
}
