memplan_library = static_library(
  'planner',
  'analyse.c',
  'chain.c',
  'check.c',
  'check_remade.c',
  'lineage.c',
  'occupancy.c',
  'pack.c',
  'profile.c',
  'remake.c',
  'revolve.c',
  'schedule.c',
  'search.c',
  'survey.c',
  'walk.c',
  dependencies: [base_dep, math_dep],
)
memplan_dep = declare_dependency(link_with: memplan_library, dependencies: base_dep)
layer_libraries += memplan_library
