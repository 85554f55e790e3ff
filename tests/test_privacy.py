"""tests/drills/test_installing.py also watches a whole run's connections."""

from tests.bench import command

CHECK = """
import vendimia
import dvc.analytics, huggingface_hub.constants, prefect.settings
print(
    dvc.analytics.is_enabled(),
    not huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY,
    prefect.settings.get_current_settings().server.analytics_enabled,
)
"""


def test_importing_vendimia_turns_the_libraries_analytics_off(tmp_path):
    inherited = ("DO_NOT_TRACK", "DVC_NO_ANALYTICS", "HF_HUB_DISABLE_TELEMETRY", "PREFECT_SERVER_ANALYTICS_ENABLED")
    unset = [word for name in inherited for word in ("-u", name)]
    assert command("env", *unset, "python", "-c", CHECK, cwd=tmp_path).stdout.split() == ["False"] * 3
