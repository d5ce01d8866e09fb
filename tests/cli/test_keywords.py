import pytest

from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.settings import keywords
from cosmo_deerflow.settings.agent import AgentSettings
from cosmo_deerflow.settings.common import HostSettings, NamedCaller, NatsSettings
from cosmo_deerflow.settings.gateway import GatewaySettings
from cosmo_deerflow.settings.loading import Settings, load_settings
from cosmo_deerflow.settings.runs import RunSettings
from scripts import write_keywords


@pytest.mark.parametrize(
    ("typed", "model"),
    [
        (keywords.NatsKeywords, NatsSettings),
        (keywords.CallerKeywords, NamedCaller),
        (keywords.HostKeywords, HostSettings),
        (keywords.AgentKeywords, AgentSettings),
        (keywords.GatewayKeywords, GatewaySettings),
        (keywords.RunKeywords, RunSettings),
        (keywords.AllKeywords, Settings),
    ],
)
def test_the_typed_keywords_are_the_settings(typed, model):
    assert set(typed.__annotations__) == set(model.model_fields)


def test_the_typed_keywords_were_written_from_the_settings_as_they_are_now():
    assert write_keywords.PATH.read_text() == write_keywords.source(), "run `python scripts/write_keywords.py`"


@pytest.mark.parametrize("value", ["pro", None])
def test_an_unknown_keyword_is_refused_with_the_nearest(value):
    with pytest.raises(BadSetting, match=r"'modee'; did you mean mode\?"):
        load_settings({"modee": value})
