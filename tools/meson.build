# Where `directory`, an installation directory, is as seen from an installed program.
from_bindir = {}
foreach directory : ['libdir', 'datadir']
  path = get_option(directory)
  if path.startswith('/') or get_option('bindir').startswith('/')
    path = get_option('prefix') / path
  else
    foreach level : get_option('bindir').split('/')
      path = '..' / path
    endforeach
  endif
  from_bindir += {directory: path}
endforeach

# A program passes this as its `install_rpath`, so that a prefix can be moved as a whole.
tool_rpath = '$ORIGIN' / from_bindir['libdir']

subdir('models')
subdir('common')
subdir('spikefit')
subdir('memplan')
if get_option('python') != 'none'
  subdir('python')
endif
executable('layer_timer', 'peers/layer_timer.c', dependencies: device_dep)
# tools/wheel compiles this itself. It is here so that tools/lint has flags for it.
static_library('newer_runtime', 'python/portable/newer_runtime.c', build_by_default: false)
