/* Building JSON with Jansson. NULL means that memory ran out, and spreads to whatever holds it. */
#ifndef SFIT_REPORT_JSON_VALUES_H
#define SFIT_REPORT_JSON_VALUES_H

#include <jansson.h>

/* ASCII, so that users' text is harmless wherever the document is shown. */
#define SFIT_JSON_FORMAT (JSON_ENSURE_ASCII | JSON_REAL_PRECISION(12))

/* A JSON string of any bytes, such as a file's name; null for NULL. */
json_t *sfit_json_text(const char *text);
/* A list of those from a NULL-terminated one; empty for NULL. */
json_t *sfit_json_texts(const char *const *texts);

/* These take both their arguments, and return the first with the second added. */
json_t *sfit_json_append(json_t *array, json_t *value);
json_t *sfit_json_merge(json_t *object, json_t *more);

#endif
