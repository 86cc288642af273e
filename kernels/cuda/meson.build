# Finds the toolkit and compiles the kernels. Sets:
#   cuda_found           whether there is a toolkit with cuBLAS, cuDNN and NVTX
#   nccl_found           whether it also has NCCL, which only several GPUs need
#   cuda_kernel_sources  the kernels, which tests also compile for the host
# and, if it is found:
#   cuda_headers_dep     the toolkit's headers
#   cuda_library_folder  where its cuBLAS lies and, unless the system provides it, its cuDNN
#   cuda_runtime_deps    the static CUDA runtime, and what it needs
#   cuda_kernels_dep     the compiled kernels with those
cuda_kernel_names = [
  'activity',
  'axes',
  'cell_backward',
  'cell_forward',
  'convolution',
  'formula',
  'formula_backward',
  'formula_tables',
  'frame_norm',
  'layers',
  'loss',
  'map',
  'matmul',
  'mix',
  'norm',
  'pool',
  'recall',
  'update',
  'upsample',
]
cuda_kernel_sources = []
foreach name : cuda_kernel_names
  cuda_kernel_sources += files(name + '.cu')
endforeach

cuda_found = false
nccl_found = false
cuda_option = get_option('cuda')
if get_option('gpu_toolkit') != ''
  nvcc = find_program(get_option('gpu_toolkit') / 'bin/nvcc', required: cuda_option)
else
  nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: cuda_option)
endif
if not nvcc.found()
  subdir_done()
endif

# NVIDIA's installers, conda-forge and Debian each lay a toolkit out in their own way.
fs = import('fs')
cuda_root = get_option('gpu_toolkit')
if cuda_root == ''
  nvcc_path = run_command('realpath', nvcc.full_path(), check: true).stdout().strip()
  cuda_root = fs.parent(fs.parent(nvcc_path))
endif
cuda_target = host_machine.cpu_family() == 'aarch64' ? 'sbsa-linux' : 'x86_64-linux'
cuda_include_args = []
cuda_library_folders = []
foreach prefix : cuda_root == '/usr' ? [] : [cuda_root / 'targets' / cuda_target, cuda_root]
  if fs.is_dir(prefix / 'include')
    cuda_include_args += ['-isystem' + prefix / 'include']
  endif
  cuda_library_folders += [prefix / 'lib', prefix / 'lib64']
endforeach
cuda_library_folder = cuda_root / 'lib'
foreach folder : cuda_library_folders
  if fs.exists(folder / 'libcublas.so')
    cuda_library_folder = folder
  endif
endforeach

foreach header : ['cuda_runtime_api.h', 'cublas_v2.h', 'cudnn.h', 'nvtx3/nvToolsExt.h']
  if not cc.has_header(header, args: cuda_include_args, required: cuda_option)
    subdir_done()
  endif
endforeach
cuda_version = cc.get_define(
  'CUDART_VERSION',
  prefix: '#include <cuda_runtime_api.h>',
  args: cuda_include_args,
).to_int()
cudnn_major = cc.get_define(
  'CUDNN_MAJOR',
  prefix: '#include <cudnn.h>',
  args: cuda_include_args,
).to_int()
cuda_option = cuda_option.require(
  cuda_version >= 12000 and cudnn_major >= 9,
  error_message: 'it needs CUDA 12 or later and cuDNN 9; tools/build --cuda 12 fetches them',
)
cudart_dep = cc.find_library('cudart_static', dirs: cuda_library_folders, required: cuda_option)
if not cudart_dep.found()
  subdir_done()
endif
cuda_found = true
nccl_found = not get_option('nccl').disabled() and cc.has_header_symbol(
  'nccl.h',
  'ncclCommInitRankConfig',
  args: cuda_include_args,
  required: get_option('nccl'),
)
cuda_headers_dep = declare_dependency(
  compile_args: [cuda_include_args, '-DSFIT_HAVE_NCCL=@0@'.format(nccl_found.to_int())],
)

# Code for x.0 also runs on x.y (so sm_60 serves a GTX 1080 Ti), and the driver compiles the last
# one's PTX for newer cards. A build that only happened to find CUDA relies on that, and takes a
# fraction of the time.
cuda_architectures = get_option('gpu_architectures')
if cuda_architectures.length() == 0
  cuda_architectures = [cuda_version >= 13000 ? '75' : '70']
  if cuda_option.enabled()
    cuda_architectures = (cuda_version >= 13000 ? [] : ['52', '60']) + cuda_architectures
    cuda_architectures += ['80', '90'] + (cuda_version >= 12080 ? ['100', '120'] : [])
  endif
endif

# Without contraction, forward and replay round alike. A spill is an error only with werror, since
# another release of nvcc may make one. The host's side is compiled so as to need no C++ library.
nvcc_args = [
  '-std=c++17',
  '-O2',
  '--fmad=false',
  '--ptxas-options=--warn-on-spills',
  '--compiler-options=-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics',
  '-Wno-deprecated-gpu-targets',
  '-I' + meson.project_source_root(),
  get_option('werror') ? ['--Werror=all-warnings'] : [],
  '--generate-code=arch=compute_@0@,code=compute_@0@'.format(cuda_architectures[-1]),
]
foreach architecture : cuda_architectures
  nvcc_args += '--generate-code=arch=compute_@0@,code=sm_@0@'.format(architecture)
endforeach

cuda_kernel_objects = []
foreach name : cuda_kernel_names
  cuda_kernel_objects += custom_target(
    input: name + '.cu',
    output: name + '.o',
    depfile: name + '.d',
    command: [nvcc, nvcc_args, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  )
endforeach
cuda_runtime_deps = [
  cudart_dep,
  threads_dep,
  cc.find_library('dl', required: false),
  cc.find_library('rt', required: false),
]
cuda_kernels_dep = declare_dependency(
  link_with: static_library('cuda_kernels', cuda_kernel_objects),
  dependencies: cuda_runtime_deps,
)
summary('CUDA', '@0@, for sm_@1@'.format(cuda_root, ', sm_'.join(cuda_architectures)))
summary('NCCL', nccl_found, bool_yn: true)
