from benchmarks.harness.installed import module_needing


def pytest_pycollect_makemodule(module_path, parent):
    return module_needing("mlx_lm").from_parent(parent, path=module_path)
