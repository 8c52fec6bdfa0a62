"""What users may rely on: the names and signatures, and an import that does nothing else."""

import ast
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import jgather
from docs import make_api
from tests.flax_nnx import needs_nnx

PINNED = Path(__file__).parents[1] / "public_api.txt"
PACKAGE = Path(jgather.__file__).parent


def describe_api():
    for name, member in make_api.public_objects():
        yield name if inspect.ismodule(member) else name + make_api.signature(member)
        if inspect.isclass(member):
            yield from (
                f"{name}.{a}" for a in vars(member) if not a.startswith("_") and a not in dir(member.__base__)
            )


@needs_nnx
def test_names_and_signatures_are_pinned():
    assert list(describe_api()) == PINNED.read_text().splitlines()


def test_no_module_is_public_by_accident():
    modules = {module.name for module in pkgutil.walk_packages(jgather.__path__, "jgather.")}
    assert {name for name in modules if "._" not in name} == {f"jgather.{name}" for name in make_api.MODULES}


def private_names(source):
    """The private names of other packages that the source imports, or reaches from an import."""
    nodes, origins = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            origins |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    names = set(origins.values())
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node).replace(".", "").isidentifier():
            root, _, rest = ast.unparse(node).partition(".")
            names |= {f"{origins[root]}.{rest}"} if root in origins else set()
    is_private = lambda part: part.startswith("_") and not part.endswith("__")
    return {
        name for name in names if not name.startswith("jgather.") and any(map(is_private, name.split(".")))
    }


def test_nothing_comes_from_the_private_part_of_another_package():
    spellings = [
        "import jax._src.core",
        "from jaxlib._jax import x",
        "from jax import _src",
        "import sys as s; s._x",
    ]
    assert all(map(private_names, spellings))
    assert [name for path in PACKAGE.rglob("*.py") for name in private_names(path.read_text())] == []


def test_importing_is_silent_and_starts_no_back_end():
    # JAX refuses to change the number of devices once a back end has started.
    program = """
import sys, jax, jgather
jax.config.update("jax_num_cpu_devices", 3)
assert len(jax.devices("cpu")) == 3
assert not {"flax", "optax", "torch", "onnx", "tensorflow"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
