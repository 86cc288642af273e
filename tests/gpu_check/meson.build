# What tools/gpu-check runs beside the programs of tests/cuda, each for a card and for the emulator.
gpu_check_python = find_program('python3')
test('gpu_check_runner', gpu_check_python, args: files('runner_test.py'), timeout: 120)

if not cuda_found
  subdir_done()
endif

tapped = '-Wl,--wrap=sfit_cuda_load'
probe_library = static_library(
  'probe',
  'algorithms.cpp',
  'probe.cpp',
  'reference.cpp',
  'steps.cpp',
  'tap.cpp',
  'update.cpp',
  cpp_args: '-Wno-deprecated-declarations',
  dependencies: cuda_test_dep,
  override_options: reference_options,
)
executable(
  'gpu_probe',
  '../cuda/card/numbers.cpp',
  link_whole: probe_library,
  link_args: tapped,
  dependencies: cuda_test_dep,
  override_options: ['optimization=1'],
)

one_card_library = static_library(
  'one_card',
  'one_card.cpp',
  dependencies: cuda_test_dep,
  override_options: test_options,
)
executable(
  'one_card_ranks_test',
  link_whole: one_card_library,
  link_args: tapped,
  dependencies: [rank_cases_dep, cuda_test_dep, ranks_dep],
  build_by_default: false,
)

if not is_variable('emulated_dep')
  subdir_done()
endif

emulated_probe = executable(
  'emulated_probe',
  link_whole: probe_library,
  link_args: tapped,
  dependencies: emulated_dep,
)
test(
  'gpu_check_probe',
  gpu_check_python,
  args: [files('probe_test.py'), emulated_probe],
  timeout: 120,
)

if is_variable('cuda_emulated_ranks_test')
  executable(
    'emulated_one_card_ranks_test',
    '../cuda/card/nccl.cpp',
    link_whole: one_card_library,
    link_args: [tapped, '-Wl,--wrap=sfit_link_test'],
    dependencies: [emulated_dep, rank_cases_dep, ranks_dep, mpi_dep.as_system()],
    override_options: test_options,
    build_by_default: false,
  )
endif
