embed_test = executable(
  'embed_test',
  'builder_test.cpp',
  'hooks_test.cpp',
  'layout_test.cpp',
  'manners_test.cpp',
  cpp_args: '-DSFIT_HAVE_JEMALLOC=@0@'.format(jemalloc_dep.found().to_int()),
  dependencies: [test_dep, spikefit_dep, jemalloc_dep, threads_dep],
  override_options: test_options,
)
# Without its caches jemalloc counts exactly what is held.
embed_env = {'OMP_WAIT_POLICY': 'passive', 'MALLOC_CONF': 'tcache:false'}
test('embed', embed_test, env: embed_env, protocol: 'gtest', timeout: 300)

# Here for the linter. The test below compiles them against an installed copy.
foreach name : ['buffers', 'passes', 'plan', 'stream', 'train']
  executable(
    'example_' + name,
    '../../docs/examples' / name + '.c',
    dependencies: spikefit_dep,
    build_by_default: false,
  )
endforeach

sanitizers = get_option('b_sanitize')
test(
  'installed',
  find_program('install-build'),
  args: [
    meson.project_build_root(),
    get_option('prefix'),
    sanitizers == 'none' ? [] : '-fsanitize=' + sanitizers,
  ],
  depends: [libspikefit, libspikefit_static, spikefit_program, memplan_program],
  timeout: 120,
)
test('subproject', find_program('subproject'), suite: 'slow', timeout: 1200)
