# The stored runs and checkpoints of releases are with the commands' tests, in tests/cli/fixtures.
foreach release : ['0.1.0']
  test(
    'released-' + release,
    find_program('python3'),
    args: [files('survey.py'), meson.current_source_dir() / release, meson.project_build_root()],
    env: {'SFIT_SANITIZE': sanitizers == 'none' ? '' : '-fsanitize=' + sanitizers},
    depends: [libspikefit, spikefit_program, memplan_program],
    timeout: 300,
  )
endforeach
