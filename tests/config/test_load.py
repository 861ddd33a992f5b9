import contextlib
import tomllib
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import fields

from backend.config import load as loader
from backend.config.choices import Choices
from backend.config.home import Home
from backend.config.load import find, load
from backend.config.reading import BadKey, read
from backend.config.resolved import hide_secrets, resolved
from backend.config.schema import Config
from backend.model.errors import CorralError
from tests.support.corral import ROOT

SAMPLES = sorted((ROOT / "config").rglob("*.toml"))


@pytest.fixture
def file(tmp_path):
    def write(text):
        path = tmp_path / "corral.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[cluster]\nnode = ['a']", "cluster.node: unknown key; did you mean nodes?"),
        ("[cluster]\njobs-per-cpu = 2", "did you mean jobs_per_cpu?"),
        ("[clustr]", "clustr: unknown key; did you mean cluster?"),
        ("nodes = ['a']", "nodes: unknown key; it belongs under [cluster]"),
        ("[cluster]\nkind = 'slrum'", "cluster.kind: cannot be 'slrum'; did you mean slurm?"),
        ("[cluster]\nkind = 'pbs'", "use one of native, slurm, oar"),
        (
            "[cluster]\njobs_per_cpu = 0",
            "cluster.jobs_per_cpu: must be a whole number, at least 1",
        ),
        ("[cluster]\nnodes = ['n[1-']", "cluster.nodes: 'n[1-' is not a node set"),
        ("[cluster]\nnodes = ['n[1-999999999]']", "more than 100,000 nodes"),
        ("[cluster]\nnodes = [1]", "cluster.nodes[1]: must be text"),
        ("[cluster]\ntransport = 'ssh'", "cluster.nodes: is needed"),
        ("[cluster]\nadmin_group = 'no-such-group'", "cluster.admin_group: there is no group"),
        ("[[cluster]]", "cluster: must be a table"),
        ("[ssh]\nconfig = 'missing'", "ssh.config: there is no file"),
        ("[jobs]\nkill_grace = 30", "jobs.kill_grace: '30' has no unit: write 30s, 30m or 30h, in quotes"),
        ("[jobs]\nkill_grace = '1:30'", "ambiguous"),
        ("[jobs]\nlaunch_timeout = '0s'", "must be longer than 0s"),
        ("[jobs]\ntemp_uids = [9, 5]", "write [5, 9]"),
        ("[jobs]\ntemp_uids = 5", "jobs.temp_uids: must be a list of 2"),
        ("[history]\nmax_size = '1K'", "history: max_size must be at least 1M"),
        ("[healing]\nauto = 'yes'", "healing.auto: must be true or false"),
        ("[healing]\nauto = true", "healing.auto: is on with no steps"),
        ("[[healing.steps]]\nname = 'a'", "healing.steps[1]: lacks the key command"),
        ("[[healing.steps]]\nname = ''\ncommand = 'c'", "healing.steps: a name is empty"),
        ("[[healing.steps]]\nname = 'a\xa0b'\ncommand = 'c'", r"invisible character '\xa0'"),
        ("[[health.checks]]\nname = 'a'\ncommand = 'c'\n" * 2, "health.checks: 2 are named 'a'"),
        ("[[health.checks]]\nname = 'a'\ncommand = 'c'\ntimeout = '0s'", "must be longer than 0s"),
        ("[health]\ninterval = '0s'", "health.interval: must be longer than 0s"),
        ("['line 9, column 1']\n" * 2, "not valid TOML"),
        ("[[queues]]\nname = 'a'\n[[queues]]\nname = 'a'", "queues: 2 are named 'a'"),
        ("[[queues]]\nname = 'a'\nnodes = 'x[1-2]'", "queues[1].nodes: x[1-2] is not in cluster.nodes"),
        ("[[devices]]\nname = 'g'\npaths = ['nvidia0']", "devices[1].paths: must be full paths"),
        ("[cluster]\nkind = slurm", "line 2"),
        ("[cluster]\nkind\xa0= 'oar'", "no-break space"),
        ("[cluster]\nkind = \u201coar\u201d", "left double quotation mark"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * 2_000_000, "larger than 1 MiB"),
        ("# café".encode("latin-1"), "save it as UTF-8"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_wrong_file_names_itself_the_key_and_the_fix(file, text, expected):
    path = file(text)
    with pytest.raises(CorralError) as caught:
        load(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert expected in str(caught.value)


def test_values_are_read_as_people_write_them(file):
    text = """\ufeff
        [cluster]
        nodes = "n[01-02], n05"
        transport = " SSH "
        jobs_per_cpu = "2"
        [jobs]
        kill_grace = "1 min"
        [history]
        max_size = "2 GiB"
        [health.checks]
        name = "one"
        command = "true"
    """
    config = load(file(text.replace("\n", "\r\n")))
    assert (config.cluster.nodes, config.cluster.transport) == (("n[01-02], n05",), "ssh")
    assert (config.jobs.kill_grace, config.history.max_size) == (60, 2 << 30)
    assert config.cluster.jobs_per_cpu == 2
    assert [check.name for check in config.health.checks] == ["one"]


def test_a_step_for_a_misspelt_check_is_refused(file):
    text = """
        [[health.checks]]
        name = "scratch"
        command = "true"
        [[healing.steps]]
        name = "fix"
        command = "true"
    """
    assert load(file(text + 'when = ["scratch"]')).healing.steps[0].when == ("scratch",)
    with pytest.raises(CorralError, match="'fix' is for 'scrach'; use one of scratch"):
        load(file(text + 'when = ["scrach"]'))


def test_a_relative_ssh_config_is_beside_the_file(file, tmp_path):
    (tmp_path / "ssh_config").touch()
    assert load(file("[ssh]\nconfig = 'ssh_config'")).ssh.config == str(tmp_path / "ssh_config")


@pytest.mark.parametrize("sample", [None, *SAMPLES], ids=lambda path: path.name if path else "defaults")
def test_samples_are_valid_and_their_resolved_form_loads_to_the_same(file, sample):
    text = resolved(load(sample))
    assert resolved(load(file(text))) == text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0:=")))
def test_any_text_survives_being_resolved_and_is_safe_to_print(text):
    config = read({"hooks": {"pre_resume": text}}, Config)
    assert read(tomllib.loads(resolved(config)), Config) == config
    assert resolved(config).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://ana:s3cret@db/corral",
        "postgresql://ana:s3cret@more@db/corral",
        "postgresql://ana:a/s3cret@db/corral",
        "postgresql://db/corral?sslmode=require&password=s3cret",
        "host=db password = 'two s3cret words' user=ana",
        r"host=db password=a\ s3cret",
        "curl https://chat.example.org/hooks/s3cret",
        "https://ana:s3cret@chat.example.org?key=s3cret",
        "PGPASSWORD=s3cret psql",
        'PGPASSWORD="two s3cret words" psql',
        "postgresql://ana@example.org:s3cret@db/corral",
        "API_TOKEN=s3cret notify",
        "SECRET_KEY=s3cret notify",
        "redfish --password s3cret reset",
        "ipmitool -I lanplus -H n1-bmc -U admin -P s3cret chassis power cycle",
        "curl -H 'Authorization: Bearer s3cret' -d @- chat",
        'curl -H "X-Auth-Token: s3cret" bmc',
    ],
)
def test_secrets_are_hidden(text):
    assert "s3cret" not in hide_secrets(text)


@pytest.mark.parametrize(
    "text", ["df -P /scratch", "ipmitool -p 623 -f /etc/corral/ipmi-password chassis power cycle; df -P /"]
)
def test_a_command_without_secrets_is_shown_whole(text):
    assert hide_secrets(text) == text


_VALUES = st.recursive(
    st.text(max_size=8) | st.integers() | st.floats() | st.booleans() | st.dates() | st.just("5m"),
    lambda values: (
        st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(["name", "command"]), values)
    ),
    max_leaves=4,
)
_KEYS = [
    (section, key)
    for section in Config.__struct_fields__
    for key in getattr(getattr(Config(), section), "__struct_fields__", ["name"])
]


@given(st.sampled_from(_KEYS), _VALUES)
def test_no_value_crashes_the_reader(place, value):
    with contextlib.suppress(BadKey):
        assert isinstance(read({place[0]: {place[1]: value}}, Config), Config)


def test_which_file_is_in_force(tmp_path, monkeypatch):
    home, site, remembered = Home(tmp_path), tmp_path / "site.toml", tmp_path / "earlier.toml"
    site.touch()
    remembered.touch()
    monkeypatch.setattr(loader, "SITE_CONFIG", site)
    assert find(home) is None, "another home must not get the site's database and nodes"
    Choices(config=str(remembered)).remember(home)
    assert find(home) == remembered
    monkeypatch.setattr(loader, "SITE_HOME", home.path)
    assert find(home) == site
    home.config_file.touch()
    assert find(home) == home.config_file
    monkeypatch.setenv("CORRAL_CONFIG", "/from/the/environment")
    assert str(find(home)) == "/from/the/environment"
    assert str(find(home, "/named")) == "/named"


def test_typed_options_must_agree_with_the_file_and_remembered_ones_give_way(file):
    assert load(None, Choices(local_nodes=3)).cluster.nodes == ("local[1-3]",)
    assert load(file("[cluster]\nkind = 'Slurm'"), Choices(attach="slurm")).cluster.kind == "slurm"
    named = file("[cluster]\nnodes = ['n1']")
    with pytest.raises(CorralError, match=r"cluster\.nodes: disagrees with --local-nodes"):
        load(named, Choices(local_nodes=3))
    for choices in (Choices(local_nodes=3, remembered=True), Choices(attach="oar", remembered=True)):
        assert load(named, choices) == load(named)


def sections(kind=Config, prefix=""):
    for field in fields(kind):
        inner = next(
            (part for part in (field.type, *get_args(field.type)) if hasattr(part, "__struct_fields__")), None
        )
        if inner:
            yield from sections(inner, f"{prefix}{field.name}.")
        else:
            yield prefix.removesuffix("."), field.encode_name


def test_every_key_is_documented_under_its_section():
    parts = (ROOT / "docs/configuration.md").read_text().split("\n## ")
    pages = {part.partition("\n")[0].strip("[]"): part for part in parts}
    assert [(section, key) for section, key in sections() if f"`{key}`" not in pages.get(section, "")] == []
