plan_page = []
foreach kind, sources : {
  'html': files('page/page.html'),
  'css': files('page/page.css'),
  'js': files('page/charts.js', 'page/page.js'),
}
  plan_page += custom_target(input: sources, output: 'plan.' + kind + '.inc', kwargs: embedding)
endforeach

memplan_program = executable(
  'memplan',
  'command.c',
  'html.c',
  'main.c',
  'measure.c',
  'output.c',
  'study.c',
  plan_page,
  dependencies: tool_common_dep,
  install: true,
  install_rpath: tool_rpath,
)
