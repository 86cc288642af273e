#include "html.h"

#include "common/page.h"
#include "common/process.h"
#include "output.h"

static const unsigned char markup[] = {
#include "plan.html.inc"
};

static const unsigned char style[] = {
#include "plan.css.inc"
};

static const unsigned char script[] = {
#include "plan.js.inc"
};

sfit_status sfit_html_write(const sfit_study *study, const char *path, sfit_error *error) {
    FILE *stream = NULL;
    SFIT_TOOL_TRY(sfit_output_open(path, &stream, error));
    json_t *document = NULL;
    sfit_status status = sfit_study_json(study, true, &document, error);
    if (status == SFIT_OK) {
        status = sfit_page_write(stream, &(sfit_page){markup, style, script}, document, error);
    }
    json_decref(document);
    return sfit_output_close(path, stream, status, error);
}
