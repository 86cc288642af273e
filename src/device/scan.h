/* The ops that a SCAN or a SCAN_BACKWARD is made of, on any back end. For each step they are
 *
 *     forward    RECALL and a product for each map; FORMULA
 *     backward   FORMULA_BACKWARD; an input gradient and RESTORE for each map
 *
 * All of them take turns with the scan's scratch. */
#ifndef SFIT_DEVICE_SCAN_H
#define SFIT_DEVICE_SCAN_H

#include "device/backend.h"

static inline bool sfit_is_scan(sfit_op_kind kind) {
    return kind == SFIT_OP_SCAN || kind == SFIT_OP_SCAN_BACKWARD;
}

typedef sfit_status sfit_op_visitor(void *context, const sfit_op *op, sfit_error *error);
typedef sfit_status sfit_op_coster(void *context, const sfit_op *op, sfit_op_cost *cost,
                                   sfit_error *error);

/* Visits them all, in the order in which they must run. */
sfit_status sfit_scan_run(const sfit_op *scan, sfit_op_visitor *visit, void *context,
                          sfit_error *error);
/* Likewise those of the next `count` steps, when so many are `done`. */
sfit_status sfit_scan_run_some(const sfit_op *scan, int32_t done, int32_t count,
                               sfit_op_visitor *visit, void *context, sfit_error *error);

/* These two take a scan without data, and look at one step that has every op. */
sfit_status sfit_scan_prepare(const sfit_op *scan, sfit_op_visitor *visit, void *context,
                              sfit_error *error);
sfit_status sfit_scan_cost(const sfit_op *scan, sfit_op_coster *cost_of, void *context,
                           sfit_op_cost *cost, sfit_error *error);

/* The formula's op at step t, and a map's product. */
sfit_op sfit_scan_formula(const sfit_op *scan, int32_t t);
sfit_op sfit_scan_product(const sfit_op *scan, int32_t map, int32_t t);

#endif
