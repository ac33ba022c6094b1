"""No import runs against the pipeline."""

import ast
import re

from tests.docs import ROOT

# Each may import from those before it. `ir` and `ops` are one layer: the builder makes ops.
LAYERS = re.findall(
    r"\w+",
    """host_ir errors units environment packages ir frontend transforms sharding cut
    kernel schedulers segment codegen lower problem pipeline fitting dump explain launch runtime
    nvfuser __init__ alphafold cli""",
)


def layer_of(module):
    package, part, *_ = [*module.split("."), "__init__"]
    return LAYERS.index(package if package == "host_ir" else "ir" if part == "ops" else part)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def test_a_layer_imports_only_earlier_ones():
    paths = [*ROOT.glob("fuser_dist/**/*.py"), *ROOT.glob("host_ir/**/*.py")]
    backwards = [
        f"{module} imports {name}"
        for path in paths
        if (module := ".".join(path.relative_to(ROOT).with_suffix("").parts))
        for name in imports(path)
        if name.startswith(("fuser_dist", "host_ir")) and layer_of(name) > layer_of(module)
    ]
    assert paths
    assert not backwards
