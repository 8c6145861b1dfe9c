import pytest

from tests.behaviour.oauth.parts import Desktop, GuardingIssuer


@pytest.fixture
async def issuer(rig):
    return await rig.stack.enter_async_context(GuardingIssuer(rig.clock))


@pytest.fixture(autouse=True)
def desktop(tmp_path, monkeypatch):
    """No test may reach the real home folder, or a real desktop's browser."""
    desktop = Desktop(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("BROWSER", str(desktop.command))
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    return desktop
