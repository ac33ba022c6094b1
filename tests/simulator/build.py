"""Building the runner and kernels with g++. Products are kept by the hash of what went in."""

import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

from fuser_dist.codegen.cuda import format_cuda
from fuser_dist.kernel.primitive import HEADERS, headers

HERE = Path(__file__).parent
PRODUCTS = HERE.parents[1] / ".pytest_cache" / "simulator"
COMPILER = ["g++", "-std=c++17", "-w", "-pipe", "-fno-strict-aliasing", f"-I{HERE}"]
COMPILER += [f"-I{HERE / 'models'}", f"-I{HEADERS}"]
SANITIZERS = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all"]


@cache
def runner():
    # Linked with the sanitizers but not instrumented: they cannot follow a switch of stacks.
    sources = [HERE / "runner.cpp", *sorted(HERE.glob("models/*.cpp"))]
    text = "".join(f'#include "{source}"\n' for source in sources)
    compiled = _build(text, ["-O2", "-fcf-protection=none", "-c", "-x", "c++", "-"])
    return _build(
        "", [*SANITIZERS, "-rdynamic", str(compiled), "-ldl", "-Wl,--no-as-needed", "-lm"]
    )


def library(kernel):
    arguments = ", ".join(f"SimulatedArgument{{each[{i}]}}" for i in range(len(kernel.parameters)))
    entry = f'extern "C" void simulated_kernel(void** each) {{ {kernel.name}({arguments}); }}'
    options = ["-g1", "-shared", "-fPIC", "-nostdlib", "-fno-exceptions", "-fwrapv"]
    options += ["-include", "builtins.h", "-x", "c++", "-", "-lgcc"]
    return _build(format_cuda(kernel) + entry, [*SANITIZERS, *options])


@cache
def _sources():
    files = sorted(file for kind in ("h", "cpp", "cuh") for file in HERE.rglob(f"*.{kind}"))
    version = subprocess.check_output([COMPILER[0], "--version"])
    return repr((version, headers(), [file.read_text() for file in files]))


def _build(text, options):
    product = PRODUCTS / hashlib.sha256(repr((_sources(), options, text)).encode()).hexdigest()
    if not product.exists():
        PRODUCTS.mkdir(parents=True, exist_ok=True)
        draft = product.with_suffix(f".{os.getpid()}")
        command = [*COMPILER, *options, "-o", draft]
        result = subprocess.run(command, input=text, text=True, capture_output=True)
        assert result.returncode == 0, f"{result.stderr}\n{text}"
        draft.replace(product)
    return product
