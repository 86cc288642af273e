/* Scans on the CPU. A linear map's weights are packed once, at the start of the scratch.
 *
 * Samples do not depend on each other, so where there are enough of them, each thread takes a band
 * through all the steps and waits for nobody. Otherwise the threads share out each op of a step,
 * and all but the linear products go back to the back end. A sample gets the same bits either way.
 */
#ifndef SFIT_DEVICE_CPU_SCAN_H
#define SFIT_DEVICE_CPU_SCAN_H

#include "device/cpu/cpu.h"
#include "device/scan.h"

sfit_status sfit_cpu_scan_cost(sfit_cpu *cpu, const sfit_op *op, sfit_op_cost *cost,
                               sfit_error *error);
sfit_status sfit_cpu_scan_prepare(sfit_cpu *cpu, const sfit_op *op, sfit_op_visitor *prepare,
                                  sfit_error *error);
sfit_status sfit_cpu_scan_run(sfit_cpu *cpu, const sfit_op *op, sfit_op_visitor *launch,
                              sfit_error *error);

#endif
