# Python cannot load a library that was built with a sanitizer.
if get_option('b_sanitize') != 'none'
  subdir_done()
endif

python_tests = {
  'env': {
    'SPIKEFIT_BUILD': meson.project_build_root(),
    'SPIKEFIT_MPIRUN': mpirun_path,
    'CXX': ' '.join(meson.get_compiler('cpp').cmd_array()),
  },
  'depends': [libspikefit, spikefit_program, memplan_program],
  'protocol': 'gtest',
}
# The time-outs leave room to install PyTorch.
foreach folder : import('fs').is_dir('torch') ? ['binding', 'torch'] : ['binding']
  name = 'python_' + folder
  test(name, find_program('run'), args: folder, timeout: 1800, kwargs: python_tests)
  test(
    name + '_slow',
    find_program('run'),
    args: [folder, '--slow'],
    suite: 'slow',
    timeout: 3600,
    kwargs: python_tests,
  )
endforeach

# wheel/run compiles this itself. It is here so that tools/lint has flags for it.
if cuda_found
  static_library(
    'probe',
    'wheel/probe.c',
    dependencies: [base_dep, cuda_headers_dep],
    build_by_default: false,
  )
endif
