project(
  'spikefit',
  'c',
  version: '0.2.0',
  meson_version: '>=1.0',
  default_options: [
    'buildtype=release',
    'c_std=c11',
    'cpp_std=c++17',
    'warning_level=2',
    'b_ndebug=if-release',
  ],
)

if host_machine.system() != 'linux'
  error('spikefit runs only on Linux. Elsewhere, use a Linux container or virtual machine, or WSL 2.')
endif

cc = meson.get_compiler('c')
subdir('src/requirements')

add_project_arguments(
  '-D_GNU_SOURCE',
  '-fvisibility=hidden',
  '-Wshadow',
  '-Wstrict-prototypes',
  '-Wmissing-prototypes',
  '-Wvla',
  language: 'c',
)

# Internal headers are named from the top ("kernels/op.h") or from src ("base/error.h").
internal_includes = include_directories('.', 'src')

math_dep = cc.find_library('m', required: false)
threads_dep = dependency('threads')
jansson_dep = dependency('jansson')

layer_libraries = []
subdir('src/base')
subdir('memplan')
subdir('kernels')
if get_option('python') == 'portable'
  cuda_library_folder = '' # on another machine, anyone might own a folder of that name
endif
subdir('src')
if meson.is_subproject()
  subdir_done()
endif
subdir('tools')
if add_languages('cpp', native: false, required: get_option('tests'))
  subdir('tests')
endif
