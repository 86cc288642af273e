state_dict_test = executable(
  'state_dict_test',
  'state_dict_test.cpp',
  dependencies: [test_dep, train_dep],
  override_options: test_options,
)
test('state_dict', state_dict_test, protocol: 'gtest', env: {'OMP_WAIT_POLICY': 'passive'})

# The time-out leaves room to install the peers.
test(
  'converter',
  find_program('with-peers'),
  args: [files('../python/lib/harness.py'), meson.current_source_dir()],
  env: {'SPIKEFIT': spikefit_program.full_path()},
  depends: spikefit_program,
  protocol: 'gtest',
  suite: 'slow',
  timeout: 3600,
)
