"""The code in the manual and in the docstrings runs."""

import doctest
import re
import shlex
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import hlvae_jax as hl
from hlvae_jax import cli
from tests.unit.test_docs import PAGE_TEXTS, PUBLIC_CALLS

CODE_BLOCKS = {
    name: re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL)
    for name, text in PAGE_TEXTS.items()
}
# The code blocks of performance.md use names that the tutorial defines.
CODE_BLOCKS["performance"] = (
    CODE_BLOCKS["analysts"][:2] + [("python", "import jax")] + CODE_BLOCKS["performance"]
)


@pytest.fixture
def short_training(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    short_config = hl.core.Recipe(
        steps_per_epoch=3, correction_subjects=10**6, correction_rows=10**6
    )
    monkeypatch.setattr(hl.core, "RECIPE", short_config)
    yield
    pyplot.close("all")


@pytest.mark.parametrize("page", [name for name, text in PAGE_TEXTS.items() if "```python" in text])
def test_the_code_runs(page, short_training):
    namespace = {"__name__": __name__}
    for language, code in CODE_BLOCKS[page]:
        if language == "python":
            exec(code, namespace)
        for line in re.findall(r"^hlvae (\w.*)", code, re.MULTILINE):
            assert cli.main(shlex.split(line)) == 0
            assert Path(line.split()[-1]).stat().st_size


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize("example_root", [hl.HLVAE, hl.core], ids=["frames", "arrays"])
def test_docstring_examples_print_their_expected_output(example_root):
    runner = doctest.DocTestRunner(verbose=False)
    namespace = {"__name__": __name__}
    calls = [example_root]
    for call, root in reversed(PUBLIC_CALLS.items()):
        if root is example_root and call is not example_root:
            calls.append(call)
    # These run first, and the other examples use the names that they define.
    setup_calls = example_root, hl.ICDKGP
    for call in sorted(calls, key=lambda call: call not in setup_calls):
        examples = doctest.DocTestParser().get_doctest(
            call.__doc__, namespace, call.__name__, None, 0
        )
        runner.run(examples, clear_globs=False)
        if call in setup_calls:
            namespace = examples.globs
    assert runner.tries > 60
    assert not runner.failures
