/* The programs build JSON as the library's reports do. */
#ifndef SFIT_COMMON_JSON_H
#define SFIT_COMMON_JSON_H

#include "report/json_values.h"

#endif
