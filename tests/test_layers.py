"""No import runs against the pipeline, or in a circle."""

import ast
import re

import networkx

from tests.docs import ROOT

# Each may import from those before it.
LAYERS = re.findall(
    r"\w+",
    """host_ir errors environment cache ir frontend transforms sharding cut kernel schedulers
    segment codegen lower problem pipeline explain runtime nvfuser __init__ alphafold cli""",
)
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("fuser_dist/**/*.py"), *ROOT.glob("host_ir/**/*.py")]
}


def layer_of(module):
    package, part, *_ = [*module.split("."), "__init__"]
    return LAYERS.index(package if package == "host_ir" else part)


def imports(statements):
    """The modules of ours that these statements name."""
    for node in statements:
        if isinstance(node, ast.Import):
            names = [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{each.name}" for each in node.names)
            names = [name if name in MODULES else node.module for name in members]
        else:
            continue
        yield from (name for name in names if name in MODULES)


def test_a_layer_imports_only_earlier_ones():
    backwards = [
        f"{module} imports {name}"
        for module, path in MODULES.items()
        for name in imports(ast.walk(ast.parse(path.read_text())))
        if layer_of(name) > layer_of(module)
    ]
    assert MODULES
    assert not backwards


def test_no_modules_import_each_other():
    """Names that only annotations use do not count: an op's gradient takes the builder of ops."""
    edges = networkx.DiGraph()
    for module, path in MODULES.items():
        body = ast.parse(path.read_text()).body
        run = [x for x in body if not ast.unparse(x).startswith("if TYPE_CHECKING")]
        statements = (node for statement in run for node in ast.walk(statement))
        edges.add_edges_from((module, name) for name in imports(statements))
    assert not list(networkx.simple_cycles(edges))
