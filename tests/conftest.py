import json
import os

import pytest
import tiny
from click.testing import CliRunner
from playwright.sync_api import sync_playwright
from programs import program
from transformers import AutoModelForCausalLM, AutoTokenizer

from locas.cli import main
from locas.retrieval.models import KEYWORDS_ONLY, RETRIEVER_VARIABLE

os.environ[RETRIEVER_VARIABLE] = KEYWORDS_ONLY  # only tests that ask for `encoders` load them
os.environ["LOCAS_NO_RESIDENT"] = "1"  # only tests/resident starts one, and it stops them


@pytest.fixture
def encoders(monkeypatch):
    """Search uses its real models, as it does by default. Such a test is slow."""
    monkeypatch.delenv(RETRIEVER_VARIABLE)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAS_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def other_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(params=[*tiny.variants(), pytest.param("real", marks=pytest.mark.slow)])
def pair(request):
    """A model and its tokenizer: a tiny one of each architecture, and a real one."""
    if request.param == "real":
        model = AutoModelForCausalLM.from_pretrained(tiny.REAL_MODEL, dtype="float32")
        return model, AutoTokenizer.from_pretrained(tiny.REAL_MODEL)
    return tiny.model(request.param), tiny.tokenizer()


@pytest.fixture
def story(tmp_path):
    (tmp_path / "story.txt").write_text(tiny.STORY, encoding="utf-8")
    return "story.txt"


@pytest.fixture(scope="module")
def browser():
    """One for each module, since Playwright's event loop would get in the way of other tests."""
    path = program("chromium", "chromium-browser", "google-chrome")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path) as browser,
    ):
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


class Command:
    def __call__(self, *arguments, stdin=None):
        result = CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    def json(self, *arguments, stdin=None):
        return json.loads(self(*arguments, "--json", stdin=stdin).stdout)

    def stopped(self, *arguments):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 130
        return result.stderr

    def error(self, *arguments, stdin=None):
        result = CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)
        assert result.exit_code != 0
        assert result.stdout == ""
        assert result.stderr.count("Error:") == 1
        return result.stderr


@pytest.fixture
def cli():
    return Command()


@pytest.fixture
def notes(cli, story, tiny_folder):
    """A stored memory that has read the story."""
    cli("read", "notes", story, "-m", tiny_folder)
    return "notes"


@pytest.fixture
def by_rule(monkeypatch):
    """Questions are written as for a language that the helper model can't read, which is quick."""
    monkeypatch.setattr("locas.synthetic.t5.T5Generator.can_read", lambda *_: False)
