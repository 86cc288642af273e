/* Tracing a loss or an update that is not finite to the samples that gave it. */
#ifndef SFIT_TOOL_SUSPECTS_H
#define SFIT_TOOL_SUSPECTS_H

#include "session.h"

/* Reads the pass again from its `position` to `end`, so that the steps that go well need keep
 * nothing, and names those samples on standard error. All ranks call it. If that fails it says
 * nothing: the failure that it was to explain is the one to report. */
void sfit_suspects_name(sfit_session *session, sfit_pass pass, int64_t end);

#endif
