/* What eval found, for the terminal, for a spreadsheet and for the run's page. */
#ifndef SFIT_TOOL_EVALUATION_H
#define SFIT_TOOL_EVALUATION_H

#include "forward.h"

/* Up to here the confusion matrix is small enough to keep without being asked for. */
#define SFIT_CLASSES_ALWAYS_CONFUSED 256

/* These take a pass that has run to its end with figures. */

sfit_status sfit_evaluation_print(const sfit_session *session, const sfit_forward_pass *pass,
                                  bool as_json, sfit_error *error);
sfit_status sfit_evaluation_write_confusion(const sfit_session *session,
                                            const sfit_forward_pass *pass, const char *path,
                                            sfit_error *error);
/* If the weights lie in a run's folder, leaves the figures there for `spikefit report`. A folder
 * that cannot be written is no failure. */
void sfit_evaluation_keep(const sfit_session *session, const sfit_forward_pass *pass);

#endif
