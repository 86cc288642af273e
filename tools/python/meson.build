# The Python distribution. Only what has the tag "python-runtime" goes into a wheel. The package
# holds a whole installation in `_prefix`, which tools/python/spikefit/_files.py looks in.
python = import('python').find_installation(pure: false)
site = python.get_install_dir()
wheel_prefix = site / 'spikefit' / '_prefix'
for_wheel = {'install_tag': 'python-runtime'}

# Where NVIDIA's wheels, which PyTorch depends on, put the libraries that are opened for a GPU.
wheel_rpath = ['$ORIGIN']
foreach package : cuda_found ? ['cu13', 'cublas', 'cudnn', 'nccl'] : []
  wheel_rpath += '$ORIGIN/../../../nvidia' / package / 'lib'
endforeach

# These are linked again because a wheel cannot hold the library's symbolic links, and because
# their run paths must not depend on the build's `libdir`.
shared_library(
  'spikefit',
  link_whole: layer_libraries,
  soversion: 0,
  install: true,
  install_dir: wheel_prefix / 'lib',
  install_rpath: ':'.join(wheel_rpath),
  kwargs: for_wheel,
)
foreach name, program : {'spikefit': spikefit_program, 'memplan': memplan_program}
  executable(
    name,
    objects: program.extract_all_objects(recursive: false),
    dependencies: tool_common_dep,
    install: true,
    install_dir: wheel_prefix / 'bin',
    install_rpath: '$ORIGIN/../lib',
    kwargs: for_wheel,
  )
endforeach

install_data('../../src/spikefit.h', install_dir: wheel_prefix / 'include', kwargs: for_wheel)
install_subdir(
  '../models',
  exclude_files: 'meson.build',
  install_dir: wheel_prefix / 'share' / 'spikefit',
  kwargs: for_wheel,
)

python.install_sources('_spikefit_commands.py')
foreach package : ['spikefit', '../convert/spikefit_convert']
  caches = run_command('find', package, '-name', '__pycache__', '-printf', '%P\n', check: true)
  install_subdir(
    package,
    exclude_directories: caches.stdout().split(),
    install_dir: site,
    kwargs: for_wheel,
  )
endforeach
