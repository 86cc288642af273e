# The programs word their own output with these too, so they link this part for themselves.
wording_library = static_library(
  'wording',
  'json_values.c',
  'words.c',
  include_directories: internal_includes,
  dependencies: jansson_dep,
)
wording_dep = declare_dependency(link_with: wording_library, dependencies: jansson_dep)

report_library = static_library(
  'report',
  'budget.c',
  'facts.c',
  'host_bytes.c',
  'json.c',
  'remedies.c',
  'report.c',
  'search.c',
  'sheet.c',
  'text.c',
  dependencies: [compile_dep, jansson_dep],
)
layer_libraries += [wording_library, report_library]
