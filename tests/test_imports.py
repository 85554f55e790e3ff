import ast

from tests.bench import ROOT

# Each may import only those after it. Modules at the top of vendimia/ come last.
LAYERS = [
    "cli",
    "web",
    "flows",
    "tasks",
    "stages",
    "serving",
    "labelling",
    "sorting",
    "report",
    "watching",
    "workspace",
    "training",
    "evaluation",
    "features",
    "models",
    "data",
    "images",
    "config",
]


def rank(module):
    package = [*module.split("."), ""][1]
    return LAYERS.index(package) if package in LAYERS else len(LAYERS)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way_even_inside_functions():
    files = [path for folder in ("vendimia", "flows", "tasks") for path in (ROOT / folder).rglob("*.py")]
    modules = {
        "vendimia." + ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("vendimia."): path
        for path in files
    }
    assert {module.split(".")[1] for module in modules if module.count(".") > 1} == set(LAYERS)
    entry_points = {"vendimia.__init__", "vendimia.__main__"}
    upward = [
        (module, imported)
        for module, path in modules.items()
        for imported in imports(path)
        if imported.startswith("vendimia.") and rank(imported) < rank(module) and module not in entry_points
    ]
    assert upward == []
