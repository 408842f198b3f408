"""The manual's links and paths exist, and every public call is documented."""

import inspect
import re
from annotationlib import Format

import pytest

import hlvae_jax as hl
from tests.paths import ROOT

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PAGE_TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}


def format_anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", PAGES)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGE_TEXTS[page]):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [format_anchor(heading) for heading in headings]


CLASSES_WITH_METHODS = "HLVAE", "ICDKGP", "Prediction", "Effects"


def list_public_names(module):
    return getattr(module, "__all__", None) or [
        name
        for name, member in vars(module).items()
        if getattr(member, "__module__", "") == module.__name__ and not name.startswith("_")
    ]


def find_public_calls():
    """Yield (call, example_root) for each public function, class and method.

    The example in the docstring of `example_root` defines the names that the call's example uses.
    """
    for name in hl.__all__:
        member = getattr(hl, name)
        if isinstance(member, type) and name in CLASSES_WITH_METHODS:
            for method_name, method in inspect.getmembers(member, inspect.isfunction):
                if not method_name.startswith("_") and "pipeline" not in method.__module__:
                    yield method, hl.HLVAE

    module_queue = [(hl, hl.HLVAE), (hl.datasets, hl.HLVAE), (hl.core, hl.core)]
    for module, example_root in module_queue:
        for name in list_public_names(module):
            member = getattr(module, name)
            if inspect.ismodule(member):
                if module is not hl.core.icdkgp:  # its submodules are internal components
                    module_queue.append((member, example_root))
            elif inspect.isclass(member) or inspect.isroutine(inspect.unwrap(member)):
                yield member, example_root
    yield hl.core.Recipe.model, hl.core
    yield hl.core.Recipe.fit, hl.core


# Reversed, so that a call that several modules export has its first example root.
PUBLIC_CALLS = dict(reversed(list(find_public_calls())))
# The first two are too slow for a docstring, so examples/ shows them. The last is a helper.
WITHOUT_EXAMPLES = {"fit_digits", "predict_digits", "as_floats"}


def test_every_public_call_documents_its_parameters_and_its_result():
    for call in PUBLIC_CALLS:
        if inspect.isclass(call) or call.__name__ == "as_floats":
            continue
        text = inspect.getdoc(call)
        signature = inspect.signature(call, annotation_format=Format.STRING)
        parameter_section = text.partition("Parameters\n")[2]
        entry_headers = re.findall(r"^[\w*][^:\n]*", parameter_section, re.MULTILINE)
        documented_names = re.findall(r"\w+", " ".join(entry_headers))
        assert set(signature.parameters) <= {"self", *documented_names}, call
        assert ("Returns\n" in text) == (signature.return_annotation != "None"), call
        assert ">>>" in text or call.__name__ in WITHOUT_EXAMPLES, call


def test_the_reference_lists_every_public_name():
    for name in [*hl.__all__, *hl.core.__all__, *hl.core.icdkgp.__all__[:2]]:
        assert re.search(rf"[`.]{name}\b", PAGE_TEXTS["reference"]), name
    for call, example_root in PUBLIC_CALLS.items():
        if example_root is hl.HLVAE and ".table." in call.__module__:
            assert re.search(
                rf"[`.]{call.__name__}\b", PAGE_TEXTS["reference"] + PAGE_TEXTS["icdkgp"]
            ), call


def test_the_paths_in_the_docs_exist():
    files = [path.as_posix() + "/" * path.is_dir() for path in ROOT.glob("[!.]*/**/*")]
    for page, text in PAGE_TEXTS.items():
        for path in re.findall(r"`((?:\w+/)*\w+\.py|(?:core|table|cli|hlvae)/[\w/]*)`", text):
            assert any(file.endswith(f"/{path}") for file in files), (page, path)
