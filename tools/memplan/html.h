/* A report as one self-contained page: the files in page/, with the report's JSON inside. */
#ifndef SFIT_MEMPLAN_HTML_H
#define SFIT_MEMPLAN_HTML_H

#include "study.h"

sfit_status sfit_html_write(const sfit_study *study, const char *path, sfit_error *error);

#endif
