gtest_dep = dependency('gtest', main: true, required: get_option('tests'))
gmock_dep = dependency('gmock', required: get_option('tests'))
if not gtest_dep.found() or not gmock_dep.found()
  subdir_done()
endif

# Most of the time to compile or lint a test goes to GoogleTest and the C++ library. So a program's
# sources are compiled as one, and their private names must differ.
as_one_source = ['unity=on', 'unity_size=16']
# Tests only drive the code under test, so they are built for compile time, not for speed.
test_options = ['optimization=0'] + as_one_source
# References and the emulator do arithmetic.
reference_options = ['optimization=1'] + as_one_source
test_dep = declare_dependency(
  dependencies: [gtest_dep, gmock_dep],
  include_directories: internal_includes,
  compile_args: '-DSFIT_SOURCE_DIR="@0@"'.format(meson.project_source_root()),
)

subdir('base')
subdir('graph')
subdir('memplan')
subdir('ops')
subdir('data')
subdir('fuzz')
subdir('parity')
subdir('net')
subdir('embed')
subdir('cli')
subdir('released')
subdir('weights')
subdir('convert')
subdir('report')
subdir('ranks')
subdir('machine')
subdir('cuda')
subdir('python')
subdir('gpu_check')
