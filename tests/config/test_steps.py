import pytest

from backend.config.load import load
from backend.model.errors import CorralError


def test_a_step_for_a_misspelt_check_is_refused(tmp_path):
    file = tmp_path / "corral.toml"
    text = """
    [[health.checks]]
    name = "scratch"
    command = "true"
    [[healing.steps]]
    name = "fix"
    command = "true"
    """
    file.write_text(text + 'when = ["scratch"]\n')
    assert load(file).healing.steps[0].when == ("scratch",)
    file.write_text(text + 'when = ["scrach"]\n')
    with pytest.raises(CorralError, match="'fix' is for 'scrach'; use one of scratch"):
        load(file)
