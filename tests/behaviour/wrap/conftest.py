import pytest
from click.testing import CliRunner

from gateway.cli.main import main


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test may reach a real host's file, or leave backups in the real home folder."""
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    for name in (
        "XDG_CONFIG_HOME",
        "CODEX_HOME",
        "CLAUDE_CONFIG_DIR",
        "GEMINI_CLI_HOME",
        "QWEN_HOME",
        "CONTINUE_GLOBAL_DIR",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    return home


@pytest.fixture
def cli():
    def cli(*words, status=0, typed=None):
        done = CliRunner().invoke(main, list(map(str, words)), input=typed, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.output

    return cli
