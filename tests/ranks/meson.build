# A test program with this dependency runs on as many ranks as its `--ranks N` says: see ranks.h.
ranks_dep = declare_dependency(
  link_whole: static_library(
    'ranks',
    'ranks.cpp',
    dependencies: [test_dep, tool_common_dep.partial_dependency(includes: true)],
    override_options: test_options,
  ),
  include_directories: '.',
  dependencies: [test_dep, comm_dep, tool_common_dep],
)

if not mpi_dep.found()
  test('ranks', find_program('sh'), args: ['-c', 'echo this build has no MPI; exit 77'])
  subdir_done()
endif

# Open MPI never frees all that it allocates.
ranks_env = {'LSAN_OPTIONS': 'detect_leaks=0'}

collectives_test = executable(
  'collectives_test',
  'collectives_test.cpp',
  dependencies: ranks_dep,
  override_options: test_options,
)
foreach ranks : ['1', '3', '4']
  test(
    'collectives-' + ranks,
    collectives_test,
    args: ['--ranks', ranks],
    env: ranks_env,
    protocol: 'gtest',
    timeout: 120,
  )
endforeach
test(
  'collectives-huge',
  collectives_test,
  args: ['--ranks', '2', '--gtest_also_run_disabled_tests', '--gtest_filter=*DISABLED*'],
  env: ranks_env,
  protocol: 'gtest',
  suite: 'slow',
  timeout: 300,
)

sharding_test = executable(
  'sharding_test',
  'sharding_test.cpp',
  dependencies: [ranks_dep, choices_dep, train_dep],
  override_options: test_options,
)
# One rank, where the stages coincide, is tests/net's.
foreach ranks, suite : {'2': ['slow'], '3': [], '4': ['slow']}
  test(
    'sharding-' + ranks,
    sharding_test,
    args: ['--ranks', ranks],
    env: ranks_env,
    protocol: 'gtest',
    suite: suite,
    timeout: 600,
  )
endforeach

actor = executable('actor', 'actor.c', dependencies: [tool_common_dep, threads_dep])
own_mpi = executable('own_mpi', 'own_mpi.c', dependencies: [spikefit_dep, mpi_dep.as_system()])
faults_test = executable(
  'faults_test',
  'faults_test.cpp',
  cpp_args: [
    '-DSFIT_PROGRAM="@0@"'.format(find_program('env').full_path()),
    '-DSFIT_SPIKEFIT="@0@"'.format(spikefit_program.full_path()),
    '-DSFIT_ACTOR="@0@"'.format(actor.full_path()),
    '-DSFIT_OWN_MPI="@0@"'.format(own_mpi.full_path()),
    '-DSFIT_MPIRUN="@0@"'.format(mpirun_path),
    '-DSFIT_HAVE_PMIX=@0@'.format(pmix_dep.found().to_int()),
  ],
  dependencies: [test_dep, jansson_dep, threads_dep],
  override_options: test_options,
)
foreach name, run : {'faults': ['Job', []], 'two-machines': ['TwoMachines', 'slow']}
  test(
    name,
    faults_test,
    args: '--gtest_filter=@0@.*'.format(run[0]),
    depends: [actor, own_mpi, spikefit_program],
    env: ranks_env,
    protocol: 'gtest',
    suite: run[1],
    timeout: 300,
  )
endforeach
