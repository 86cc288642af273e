compile_dependencies = [memplan_dep, graph_dep, device_dep, math_dep]
compile_library = static_library(
  'compile',
  'blocks.c',
  'compiler.c',
  'emit_exchange.c',
  'emit_fused.c',
  'emit_loss.c',
  'emit_ports.c',
  'emit_step.c',
  'emit_storage.c',
  'emit_units.c',
  'emit_update.c',
  'emit_weighted.c',
  'emit_weights.c',
  'emitter.c',
  'lower.c',
  'parcels.c',
  'plan.c',
  'plan_curve.c',
  'plan_options.c',
  'plan_report.c',
  'plan_variants.c',
  'workshop.c',
  dependencies: compile_dependencies,
)
compile_dep = declare_dependency(link_with: compile_library, dependencies: compile_dependencies)
layer_libraries += compile_library
