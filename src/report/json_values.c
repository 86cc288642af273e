#include "report/json_values.h"

#include "report/words.h"

json_t *sfit_json_text(const char *text) {
    if (!text) {
        return json_null();
    }
    json_t *string = json_string(text);
    return string ? string : json_string(sfit_text_safe(text).text);
}

json_t *sfit_json_append(json_t *array, json_t *value) {
    if (json_array_append_new(array, value) != 0) {
        json_decref(array);
        return NULL;
    }
    return array;
}

json_t *sfit_json_texts(const char *const *texts) {
    json_t *list = json_array();
    for (; texts && *texts; texts++) {
        list = sfit_json_append(list, sfit_json_text(*texts));
    }
    return list;
}

json_t *sfit_json_merge(json_t *object, json_t *more) {
    if (json_object_update_new(object, more) != 0) {
        json_decref(object);
        return NULL;
    }
    return object;
}
