# By pkg-config alone: Meson's own search for MPI needs a Fortran or C++ wrapper on some systems.
mpi_dep = dependency('ompi-c', required: get_option('mpi'))
# MPI's own start-up library, which can tell who is missing while MPI_Init still waits.
pmix_dep = dependency('', required: false)
mpirun_path = ''
if mpi_dep.found()
  pmix_dep = dependency('pmix', required: false, include_type: 'system')
  # The launcher must be this library's. On Debian plain `mpirun` may be another MPI's.
  mpi_programs = mpi_dep.get_variable('prefix') / 'bin'
  mpirun_path = find_program(
    mpi_programs / 'mpirun.openmpi',
    mpi_programs / 'mpirun',
    'mpirun.openmpi',
    'mpirun',
  ).full_path()
endif

comm_sources = files(
  'collectives.c',
  'host.c',
  'launcher.c',
  'queue.c',
  'roll_call.c',
  'watch.c',
  'world.c',
  mpi_dep.found() ? 'link_mpi.c' : 'link_unbuilt.c',
)
comm_dependencies = [device_dep, threads_dep, math_dep, mpi_dep.as_system(), pmix_dep]
if nccl_found
  comm_sources += files('nccl.c', 'nccl_traffic.c')
  comm_dependencies += cuda_headers_dep
else
  comm_sources += files('nccl_unbuilt.c')
endif

comm_library = static_library(
  'comm',
  comm_sources,
  c_args: [
    '-DSFIT_HAVE_PMIX=@0@'.format(pmix_dep.found().to_int()),
    '-DSFIT_MPIRUN="@0@"'.format(mpirun_path),
  ],
  dependencies: comm_dependencies,
)
comm_dep = declare_dependency(link_with: comm_library, dependencies: device_dep)
layer_libraries += comm_library
