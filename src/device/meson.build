device_sources = files('backend.c', 'op_traits.c', 'scan.c')
device_dependencies = [base_dep]
subdir('cpu')
subdir('cuda')

device_library = static_library('device', device_sources, dependencies: device_dependencies)
device_dep = declare_dependency(link_with: device_library, dependencies: device_dependencies)
layer_libraries += device_library
