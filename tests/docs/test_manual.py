"""The code in the README and the docs, the examples, and installing the package."""

import configparser
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, run_python

import tf_optim

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OWN_PROCESS = ("devices.md", "extending.md")  # they create a strategy, or register a class


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.grid
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.full] * (page.name in OWN_PROCESS))
        for page in PAGES
        if code_of(page) and page.name != "keras2.md"  # tests/keras2 runs that
    ],
    ids=lambda page: page.name,
)
def test_a_page_s_code_runs(page, tmp_path, monkeypatch, capsys):
    code = code_of(page) + "\nprint('page done')"
    if page.name in OWN_PROCESS:
        assert "page done" in run_python("-c", code, cwd=tmp_path)
        return
    monkeypatch.chdir(tmp_path)
    exec(compile(code, str(page), "exec"), {})
    assert "page done" in capsys.readouterr().out


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """The anchors of its headings, which GitHub and Zensical spell alike for plain words."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = (page.parent / path).resolve() if path else page
    if not target.exists() or not target.is_relative_to(page.parent):
        # The site holds nothing outside docs/.
        return False
    # Zensical checks those.
    return not anchor or target.parent.name == "reference" or anchor in anchors_of(target)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_a_page_s_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^):]+)\)", prose_of(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []


def test_installing_without_dependencies_names_all_but_tensorflow():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    needed = {
        name
        for name in setup["options"]["install_requires"].split()
        if not name.startswith("tensorflow")
    }
    (command,) = re.findall(r"--no-deps \.\npip install (.*)", (ROOT / "docs/index.md").read_text())
    assert set(shlex.split(command)) == needed


def test_every_class_and_function_is_in_the_manual():
    optimizers, moving = (
        (ROOT / "docs" / name).read_text() for name in ("optimizers.md", "moving.md")
    )
    assert [name for name in tf_optim.list_optimizers() if f"`{name}`" not in optimizers] == []
    assert [name for name in tf_optim.ops.__all__ if f"ops.{name}" not in moving] == []


def percentages(example, *arguments):
    output = run_python(ROOT / "examples" / example, *arguments)
    return [float(x) for x in re.findall(r"[Hh]eld-out accuracy.*?([\d.]+)%", output)], output


@pytest.mark.full
def test_the_cnn_example():
    (accuracy,), output = percentages("train_cnn.py")
    assert accuracy >= 97
    assert "predictions match" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "arguments", "count", "floor"),
    [
        ("finetune.py", [], 1, 95),
        ("distributed.py", [], 1, 95),
        ("distributed.py", ["--workers", "2"], 1, 95),
        ("embeddings.py", ["--rows", "65536"], 4, 50),
    ],
)
def test_the_other_examples(example, arguments, count, floor):
    accuracies, _ = percentages(example, *arguments)
    assert len(accuracies) == count
    assert min(accuracies) >= floor


@pytest.mark.slow
def test_the_recommender_example():
    output = run_python(ROOT / "examples/recommender.py", "--rows", "65536")
    (guess,), errors = (
        re.findall(r"the mean: ([\d.]+)", output),
        re.findall(r"held-out squared error ([\d.]+)", output),
    )
    assert len(errors) == 5
    assert max(map(float, errors)) < 0.8 * float(guess)
    daily = re.findall(r"([\d.]+) on all so far", output)
    assert len(daily) == 3
    assert max(map(float, daily)) < 0.9 * float(guess)
    assert output.count("predictions match") == 2


@pytest.mark.slow
def test_the_physics_informed_example(tmp_path):
    arguments = ("--seconds", "25", "--plot", tmp_path / "errors.png")
    output = run_python(ROOT / "examples/physics_informed.py", *arguments)
    errors = list(map(float, re.findall(r"relative error (\S+)", output)))
    assert len(errors) == 5
    assert max(errors) < 0.3
    assert (tmp_path / "errors.png").stat().st_size > 0


@pytest.mark.slow
def test_the_language_model_example(tmp_path):
    output = run_python(ROOT / "examples/language_model.py", "--plot", tmp_path / "curves.png")
    (adamw, all_steps), (muon, steps) = re.findall(
        r"validation loss ([\d.]+) after (\d+) steps", output
    )
    assert (all_steps, steps) == ("400", "220")
    assert float(muon) < 1.01 * float(adamw) < 2  # they end level, and seeds differ by 0.4%
    assert (tmp_path / "curves.png").stat().st_size > 0


USE = """
import keras, numpy as np, tensorflow as tf, tf_optim, pathlib
assert pathlib.Path(tf_optim.__file__).parent.parent.name == "site"
assert (pathlib.Path(tf_optim.__file__).parent / "py.typed").exists()
model, x = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), np.ones((4, 2), "float32")
model.compile(optimizer=tf_optim.AdamW(), loss="mse")
model.fit(x, x[:, :1], verbose=0)
model.save("m.keras")
keras.saving.load_model("m.keras").export("served", verbose=False)
served = tf.saved_model.load("served")  # its variables live only as long as it does
np.testing.assert_allclose(served.serve(x), model(x), rtol=1e-6)
print("installed copy works")
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_works(source, tmp_path):
    def pip(*arguments):
        subprocess.run(
            [sys.executable, "-m", "pip", *map(str, arguments), "-q", "--no-deps"], check=True
        )

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        pip("wheel", package, "--wheel-dir", tmp_path)
        (package,) = tmp_path.glob("*.whl")
    pip("install", package, "--target", tmp_path / "site")
    outside = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site")}
    assert "installed copy works" in run_python("-c", USE, **outside)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    example = "train_cnn.py" if source == "wheel" else "finetune.py"
    assert "out accuracy" in run_python(tmp_path / "examples" / example, **outside)
