# The cases know no back end, so whatever uses them links one: `device_dep`, or its own build.
# Their references do real arithmetic, so unlike other tests they are optimised.
op_cases_library = static_library(
  'op_cases',
  'axis_cases.cpp',
  'activity_cases.cpp',
  'cell_cases.cpp',
  'formula_cases.cpp',
  'frame_cases.cpp',
  'loss_cases.cpp',
  'map_cases.cpp',
  'neuron_reference.cpp',
  'norm_cases.cpp',
  'op_cases.cpp',
  'plain_cases.cpp',
  'trial.cpp',
  'update_cases.cpp',
  'window_cases.cpp',
  include_directories: internal_includes,
  override_options: reference_options,
)
op_cases_dep = declare_dependency(
  link_with: op_cases_library,
  dependencies: equations_dep,
  include_directories: internal_includes,
)

test(
  'ops',
  executable(
    'ops_test',
    'cpu_test.cpp',
    'products_test.cpp',
    dependencies: [test_dep, op_cases_dep, device_dep],
    override_options: test_options,
  ),
  env: {'OMP_WAIT_POLICY': 'passive'},
  protocol: 'gtest',
  timeout: 300,
)

executable('products_benchmark', 'products_benchmark.c', dependencies: device_dep)

# The limits are for CUDA 13's compiler.
if cuda_found and cuda_version >= 13000
  test(
    'instructions',
    find_program(meson.project_source_root() / 'tools/count-instructions'),
    args: ['--cuda', cuda_root],
    suite: 'slow',
    timeout: 1800,
  )
endif
