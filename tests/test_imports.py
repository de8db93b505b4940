import graphlib

import grimp


def test_no_module_is_in_an_import_circle():
    """import-linter holds the layers. This holds the modules within each, lazy imports included."""
    graph = grimp.build_graph("fabric_kernel", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    imports["fabric_kernel"] = set()  # It names the public classes for type checkers alone.
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 400
