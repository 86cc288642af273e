/* Scans on the CPU. A linear map's weights are packed once, at the start of the scratch, and every
 * other op of a step goes back to the back end. */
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
