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

ops_test = executable(
  'ops_test',
  'cpu_test.cpp',
  'products_test.cpp',
  dependencies: [test_dep, op_cases_dep, device_dep],
  override_options: test_options,
)
test('ops', ops_test, env: {'OMP_WAIT_POLICY': 'passive'}, protocol: 'gtest', timeout: 300)

# The same tests of the AVX-512 kernels, for a processor that has only AVX2. These objects leave the
# linker no need of the real ones. The test builds them itself, so that no other run pays for that.
if 'avx512' in cpu_variants
  executable(
    'emulated_avx512_test',
    objects: ops_test.extract_all_objects(recursive: false),
    link_whole: static_library(
      'emulated_avx512',
      cpu_kernel_sources,
      cpu_product_sources,
      '../../src/device/cpu/cpu.c',
      c_args: [
        cpu_kernel_args,
        ['-mavx2', '-mfma', '-Wno-psabi', '-DSFIT_ISA=avx512'],
        ['-include', 'tests/ops/emulated_avx512.h'],
      ],
      dependencies: device_dep.partial_dependency(compile_args: true, includes: true),
      override_options: ['optimization=0'],
      build_by_default: false,
    ),
    dependencies: [test_dep, op_cases_dep, device_dep],
    link_language: 'cpp',
    build_by_default: false,
  )
  test(
    'emulated_avx512',
    find_program('emulate-avx512'),
    args: meson.project_build_root(),
    suite: 'slow',
    timeout: 1800,
  )
endif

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
