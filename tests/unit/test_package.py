import ast
import gc
import re
import signal
import subprocess
import sys
import time
from graphlib import TopologicalSorter

import pytest

from hlvae_jax import interrupts
from hlvae_jax.files import write_atomically
from tests.paths import ROOT

PACKAGE_DIRECTORY = ROOT / "hlvae_jax"
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text("utf-8")
# The directories of the architecture's table, in import order.
DIRECTORIES = re.findall(r"^\| `([\w/]+)/` \|", ARCHITECTURE, re.MULTILINE)
# The top-level packages, in import order.
LAYERS = "core", "legacy", "table", "datasets", "cli"
FILES = sorted(PACKAGE_DIRECTORY.rglob("*.py"))


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {get_module_name(path): path for path in FILES}


def find_imports(path):
    """Yield the library's modules that a file imports anywhere, under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                if submodule in MODULES:
                    yield submodule
                elif node.module in MODULES:
                    yield node.module


IMPORTS = {name: set(find_imports(path)) for name, path in MODULES.items()}
IMPORT_PAIRS = [(name, target) for name, targets in IMPORTS.items() for target in targets]


def find_last_index(layer):
    """Return the index in DIRECTORIES of the last directory of a top-level package."""
    return max(index for index, name in enumerate(DIRECTORIES) if name.startswith(f"{layer}/"))


def get_import_rank(module):
    """Return the index in DIRECTORIES of the directory of `module`."""
    directory = MODULES[module].parent.relative_to(PACKAGE_DIRECTORY).as_posix()
    if module in ("hlvae_jax", "hlvae_jax.api"):  # these re-export `table`
        return find_last_index("table")
    if directory == "core":  # it re-exports its subpackages
        return find_last_index("core")
    if directory in (".", "legacy", "table"):  # these import no subpackage
        return -1
    return DIRECTORIES.index(directory)


def test_directories_import_only_those_above_them_in_the_architecture():
    assert ("hlvae_jax.core.gp.prior", "hlvae_jax.core.gp.kernels") in IMPORT_PAIRS
    violations = [
        (name, target)
        for name, target in IMPORT_PAIRS
        if get_import_rank(target) > get_import_rank(name)
    ]
    assert violations == []


def test_top_level_packages_import_only_earlier_layers():
    layer_indices = {
        module: index
        for index, layer in enumerate(LAYERS)
        for module in MODULES
        if module.split(".")[:2] == ["hlvae_jax", layer]
    }
    violations = [
        (name, target)
        for name, target in IMPORT_PAIRS
        if name in layer_indices and layer_indices.get(target, -1) > layer_indices[name]
    ]
    assert violations == []


def test_no_modules_import_each_other_in_a_cycle():
    assert len(list(TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


def test_every_package_has_a_docstring_and_at_most_12_modules():
    for directory in {path.parent for path in FILES}:
        assert ast.get_docstring(ast.parse((directory / "__init__.py").read_text("utf-8"))), (
            directory
        )
        assert len(list(directory.glob("[!_]*.py"))) <= 12, directory


def test_git_ignores_no_source_file():
    """The wheel omits what git ignores, even if it was committed."""
    patterns = set((ROOT / ".gitignore").read_text("utf-8").split())
    directory_patterns = {f"{part}/" for path in FILES for part in path.relative_to(ROOT).parts}
    assert not directory_patterns & patterns


def test_importing_the_core_loads_no_frame_plotting_or_tfp_library():
    code = "import sys, hlvae_jax.core; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pandas", "polars", "matplotlib", "tensorflow_probability"} & set(loaded)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode):
    path = tmp_path / "result"
    path.touch()
    path.chmod(mode)
    with write_atomically(path) as temporary_path:
        assert temporary_path.parent.stat().st_mode & 0o077 == 0
        temporary_path.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)


def test_an_interrupt_in_a_garbage_collector_callback_is_redelivered():
    def raise_interrupt(phase, info):
        gc.callbacks.remove(raise_interrupt)
        raise KeyboardInterrupt

    def collect_and_wait():
        gc.callbacks.append(raise_interrupt)
        gc.collect()
        for _ in range(500):
            time.sleep(0.01)

    # A background job has no SIGINT handler.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), interrupts.redeliver_interrupts():
            collect_and_wait()
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_a_failed_write_leaves_the_old_file_and_no_temporary_file(tmp_path):
    def write_and_fail():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("half")
            raise OSError("disk full")

    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(OSError, match="disk full"):
        write_and_fail()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_imports_between_benchmark_modules_exist():
    """Most benchmarks need the bench extra, so the other tests never import them."""
    directory = ROOT / "benchmarks"
    checked_count = 0
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if not isinstance(node, ast.ImportFrom) or "_suite" not in node.module:
                continue
            module_path = directory.joinpath(*node.module.split("."))
            if module_path.is_dir():
                module_paths = [module_path / alias.name for alias in node.names]
            else:
                module_paths = [module_path]
            for module_path in module_paths:
                assert module_path.with_suffix(".py").exists(), (path, module_path)
                checked_count += 1
    assert checked_count
