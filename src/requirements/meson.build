# Names everything that a build lacks at once, with the command that installs it. Whoever runs
# `pip install` sees only this message, and never the scripts in tools.
# Each row: the name; a pkg-config module or a header; the package in Debian, Fedora and conda-forge.
requirements = [
  ['oneDNN', 'oneapi/dnnl/dnnl.h', 'libdnnl-dev', 'onednn-devel', '"onednn=*=omp*"'],
  ['Jansson', 'jansson', 'libjansson-dev', 'jansson-devel', 'jansson'],
  ['libjpeg', 'libjpeg', 'libjpeg-dev', 'libjpeg-turbo-devel', 'libjpeg-turbo'],
  ['libpng', 'libpng', 'libpng-dev', 'libpng-devel', 'libpng'],
  ['giflib', 'gif_lib.h', 'libgif-dev', 'giflib-devel', 'giflib'],
  ['libwebp', 'libwebpdemux', 'libwebp-dev', 'libwebp-devel', 'libwebp-base'],
  ['libtiff', 'libtiff-4', 'libtiff-dev', 'libtiff-devel', 'libtiff'],
  ['zlib', 'zlib', 'zlib1g-dev', 'zlib-devel', 'zlib'],
]
if not meson.is_subproject() and get_option('b_sanitize') == 'none'
  requirements += [['jemalloc', 'jemalloc', 'libjemalloc-dev', 'jemalloc-devel', 'jemalloc']]
endif

lacking = []
if not find_program('pkg-config', 'pkgconf', required: false).found()
  lacking += [['pkg-config', '', 'pkg-config', 'pkgconf-pkg-config', 'pkg-config']]
endif
foreach row : requirements
  if row[1].endswith('.h')
    found = cc.has_header(row[1])
  else
    found = dependency(row[1], required: false, allow_fallback: true).found()
  endif
  lacking += found ? [] : [row]
endforeach

if lacking.length() > 0
  names = []
  apt = []
  dnf = []
  conda = []
  foreach row : lacking
    names += row[0]
    apt += row[2]
    dnf += row[3]
    conda += row[4]
  endforeach
  error(
    '\n'.join(
      'building spikefit needs @0@, which this machine lacks.'.format(', '.join(names)),
      '  Debian, Ubuntu:  sudo apt install ' + ' '.join(apt),
      '  Fedora:          sudo dnf install ' + ' '.join(dnf),
      '  conda:           conda install -c conda-forge c-compiler pkg-config ' + ' '.join(conda),
      'Or, in a clone and without root, tools/build makes the programs and tools/wheel a wheel;',
      'both fetch all that they need.',
    ),
  )
endif
