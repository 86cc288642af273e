if not cuda_found
  test('cuda', find_program('sh'), args: ['-c', 'echo "built without CUDA"; exit 77'])
  subdir_done()
endif

cuda_test_dep = declare_dependency(dependencies: [cuda_headers_dep, train_dep])

# The tests that run on a card and on the emulator alike.
gpu_cases_dep = declare_dependency(
  link_whole: static_library(
    'gpu_cases',
    'gpu_cases.cpp',
    'routine.cpp',
    'step_cases.cpp',
    dependencies: [test_dep, cuda_headers_dep],
    override_options: test_options,
  ),
  dependencies: [op_cases_dep, choices_dep],
)

# On the real back end: these skip themselves without a GPU. tools/gpu-check runs both programs.
cuda_device_test = executable(
  'cuda_device_test',
  'no_driver_test.cpp',
  dependencies: [gpu_cases_dep, cuda_test_dep],
  override_options: test_options,
)
test('cuda_device', cuda_device_test, protocol: 'gtest', timeout: 600)

# Likewise for ranks, with a GPU each. Only tools/gpu-check runs the real one on several.
rank_cases_dep = declare_dependency(
  link_whole: static_library(
    'rank_cases',
    'rank_cases.cpp',
    dependencies: test_dep,
    override_options: test_options,
  ),
  dependencies: choices_dep,
)
executable('cuda_ranks_test', dependencies: [rank_cases_dep, cuda_test_dep, ranks_dep])

bandwidth_library = static_library(
  'bandwidth',
  'bandwidth.cpp',
  dependencies: cuda_test_dep,
  override_options: test_options,
)
executable('cuda_bandwidth', link_whole: bandwidth_library, dependencies: cuda_test_dep)

cpp = meson.get_compiler('cpp')
cudnn_deps = []
foreach part : ['graph', 'ops', 'cnn']
  cudnn_deps += cpp.find_library('cudnn_' + part, dirs: cuda_library_folder, required: false)
endforeach
if host_machine.cpu_family() != 'x86_64' or not cudnn_deps[-1].found()
  test('cuda_emulated', find_program('sh'), args: ['-c', 'echo "needs x86-64 and cuDNN"; exit 77'])
  subdir_done()
endif

# The very same kernels, under names that the C++ compiler takes.
host_kernel_sources = []
foreach kernel : cuda_kernel_sources
  name = import('fs').name(kernel)
  host_kernel_sources += custom_target(
    output: name + '.cpp',
    command: ['printf', '#include "kernels/cuda/%s"', name],
    capture: true,
  )
endforeach
host_kernels_library = static_library(
  'host_kernels',
  host_kernel_sources,
  'specimens.cpp',
  cpp_args: [
    '-DSFIT_CUDA_SHIM="tests/cuda/shim.h"',
    '-ffp-contract=off',
    '-fno-strict-aliasing',
    '-fsanitize=alignment,bounds',
    '-ftls-model=initial-exec',
    '-Wno-unknown-pragmas',
  ],
  include_directories: internal_includes,
  dependencies: cuda_headers_dep,
  override_options: ['optimization=1'],
  pic: true,
)

# Shared, for the reason in simt/shared_memory.h.
emulator_library = shared_library(
  'emulator',
  'card/convolution.cpp',
  'card/cublas.cpp',
  'card/cudnn.cpp',
  'card/graphs.cpp',
  'card/loader.cpp',
  'card/machine.cpp',
  'card/memory.cpp',
  'card/numbers.cpp',
  'card/nvml.cpp',
  'card/runtime.cpp',
  'card/streams.cpp',
  'simt/fiber.cpp',
  'simt/simt.cpp',
  cpp_args: ['-Wno-deprecated-declarations', '-fno-semantic-interposition'],
  link_args: '-Wl,--wrap=__ubsan_handle_type_mismatch_v1,--wrap=__ubsan_handle_out_of_bounds',
  link_whole: host_kernels_library,
  include_directories: internal_includes,
  dependencies: [cuda_headers_dep, cudnn_deps, threads_dep],
  override_options: reference_options,
)

# The real host code. The one change lets a test lower the size at which library calls are split.
adjustable_copies = custom_target(
  input: '../../src/device/cuda/copies.c',
  output: 'adjustable_copies.c',
  command: [
    'sed',
    ['-e', 's/^#define [A-Z_]*SLAB_BYTES /&sfit_emulated_slab_bytes/'],
    ['-e', 's/^#define MOST_ELEMENTS /&sfit_emulated_call_elements/'],
    '@INPUT@',
  ],
  capture: true,
)
emulated_backend_library = static_library(
  'emulated_backend',
  cuda_runtime_sources,
  adjustable_copies,
  c_args: ['-include', 'tests/cuda/card/slabs.h'],
  dependencies: [base_dep, cuda_headers_dep],
)

# These come first, so the linker has no need of the real loader and kernels in the layers' archives.
emulated_dep = declare_dependency(
  link_whole: emulated_backend_library,
  link_with: emulator_library,
  dependencies: cuda_test_dep,
)

cuda_emulated_test = executable(
  'cuda_emulated_test',
  'embedding_test.cpp',
  'emulator_test.cpp',
  'passes_test.cpp',
  'products_test.cpp',
  'graphs_test.cpp',
  'runtime_test.cpp',
  dependencies: [emulated_dep, gpu_cases_dep],
  override_options: test_options,
)
test(
  'cuda_emulated',
  cuda_emulated_test,
  # The slow suite runs those.
  args: '--gtest_filter=-*.Slowly*:Gpu/Ops.*_bf16:Gpu/Plain*_bf16:Gpu/Plain*_fp32',
  protocol: 'gtest',
  timeout: 600,
  priority: 1,
)
foreach seed, filter : {'0': '*.Slowly*', '1': '-*.Slowly*', '2': '-*.Slowly*'}
  test(
    'cuda_emulated_seed_' + seed,
    cuda_emulated_test,
    args: '--gtest_filter=' + filter,
    env: {'SFIT_EMULATOR_SEED': seed},
    protocol: 'gtest',
    suite: 'slow',
    timeout: 1800,
  )
endforeach

# Preloaded, it takes the place of libspikefit and puts any program on the emulated card.
emulated_spikefit_library = shared_library(
  'spikefit_emulated',
  'verdict.cpp',
  link_whole: layer_libraries,
  link_with: emulator_library,
  include_directories: internal_includes,
)

cuda_program_test = executable(
  'cuda_program_test',
  'program_test.cpp',
  cpp_args: [
    '-DSFIT_PROGRAM="@0@"'.format(spikefit_program.full_path()),
    '-DSFIT_EMULATED_LIBRARY="@0@"'.format(emulated_spikefit_library.full_path()),
    '-DSFIT_VGG16="@0@"'.format(meson.project_source_root() / 'tools/models/vgg16.json'),
  ],
  dependencies: [test_dep, jansson_dep, codec_deps],
  override_options: test_options,
)
foreach name, choice : {'': ['-*.Slowly*', []], '-slow': ['*.Slowly*', 'slow']}
  test(
    'cuda_program' + name,
    cuda_program_test,
    args: '--gtest_filter=' + choice[0],
    suite: choice[1],
    depends: [spikefit_program, emulated_spikefit_library],
    protocol: 'gtest',
    timeout: 300,
  )
endforeach

executable('cuda_emulated_bandwidth', link_whole: bandwidth_library, dependencies: emulated_dep)

if not nccl_found or not mpi_dep.found()
  test('cuda_ranks', find_program('sh'), args: ['-c', 'echo "needs NCCL and MPI"; exit 77'])
  subdir_done()
endif

cuda_emulated_ranks_test = executable(
  'cuda_emulated_ranks_test',
  'nccl_test.cpp',
  link_whole: static_library(
    'nccl_stand_in',
    'card/nccl.cpp',
    include_directories: internal_includes,
    dependencies: [cuda_headers_dep, mpi_dep.as_system()],
    override_options: ['optimization=1'],
  ),
  link_args: '-Wl,--wrap=sfit_link_test',
  dependencies: [emulated_dep, rank_cases_dep, ranks_dep],
  override_options: test_options,
)
# The cases in `Job` are started by those in `Alone`.
cuda_rank_runs = {
  '1': ['1', '-Job.*:*Slowly*:Together.*', []],
  '2': ['2', '-Job.*:*Slowly*:Alone*', []],
  '3': ['3', '-Job.*:*Slowly*:Alone*', ['slow']],
  'time-outs': ['1', 'AloneSlowly/*', ['slow']],
  'every-case': ['3', '*.Slowly*', ['slow']],
}
foreach name, run : cuda_rank_runs
  test(
    'cuda_ranks-' + name,
    cuda_emulated_ranks_test,
    args: ['--ranks', run[0], '--gtest_filter=' + run[1]],
    env: ranks_env,
    protocol: 'gtest',
    suite: run[2],
    timeout: run[2] == [] ? 300 : 1800,
  )
endforeach
