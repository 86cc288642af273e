# oneDNN ships no pkg-config file.
dnnl_dep = cc.find_library('dnnl', has_headers: 'oneapi/dnnl/dnnl.h')

# The programs ask which CPUs they may use too, so they link this part for themselves.
openmp_dep = dependency('openmp', language: 'c')
cores_library = static_library(
  'cores',
  'cores.c',
  include_directories: internal_includes,
  dependencies: openmp_dep,
)
cores_dep = declare_dependency(link_with: cores_library, dependencies: openmp_dep)
layer_libraries += cores_library

device_sources += files(
  'backend.c',
  'conv.c',
  'conv_plan.c',
  'cost.c',
  'cpu.c',
  'host.c',
  'onednn.c',
  'product_cost.c',
  'products.c',
  'scan.c',
  'team.c',
)
device_dependencies += [cpu_kernels_dep, dnnl_dep, cores_dep, threads_dep, math_dep]
