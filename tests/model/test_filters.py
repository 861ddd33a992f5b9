import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backend.model import filters
from backend.model.errors import UsageError
from backend.model.filters import asks_for_finished, join_words, must_be_exact, parse
from backend.model.jobs import JobState

G = 1 << 30
JOB = {
    "id": "12",
    "name": "Train [v2] 50%",
    "user": "ana",
    "queue": "GPU",
    "state": JobState.RUNNING,
    "reason": "",
    "nodes": ["n02", "n07"],
    "node_count": 2,
    "cpus": 8,
    "cpu": 0.4,
    "cpu_fraction": 0.05,
    "mem": 3 * G,
    "mem_peak": 4 * G,
    "mem_fraction": 0.85,
    "run_seconds": 5400,
    "time_left": None,
    "time_fraction": None,
    "exit_status": None,
    "flags": ("idle",),
    "words": "12\nTrain [v2] 50%\nana\nGPU\nn02\nn07",
}


def matches(text, **changes):
    job = JOB | changes
    return all(term.test()(job[term.column]) for term in parse(text))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "user:ana state:running node:n[01-04] mem>80% idle",
        "  USER:ANA\tState:RUNNING  NODE:N07 MEM>80% Idle\r\n",
        "user:bob,ana",
        "user=ana",
        "user: ana",
        "-user:bob !user:an user!=anab",
        "state:run",
        "state:suspended,running",
        "running -waiting -finished",
        "node:n[01-09]!n07",
        "node:n[01, 02]",
        "-node:n[03-06]",
        "name:train*",
        "name:*[v2]*",
        'name:"train [v2] 50%"',
        "name:other,'Train [v2] 50%'",
        "queue:gpu partition:GPU",
        "id:12 id:10-20 id:1,12 id:1*",
        "cpu<0.5 cpu<10% cpus>=8 cpus:8 nodes>1 nodes:2",
        "mem>2G mem<=3GiB mem > 2 GiB mem:>512m peak>3.5g mem>0",
        "-mem>3G",
        "time>1h time<1:30:01 time>=1h30m",
        "flag:idle -flag:near -stale",
        "rain ANA n07 -bob '[v2] 50'",
    ],
)
def test_matches(text):
    assert matches(text)


@pytest.mark.parametrize(
    "text",
    [
        *["user:an", "user:anab", "-user:ANA", "user:ana user:bob", "state:waiting", "-running"],
        *["node:n0", "node:n2", "node:n[03-06]", "-node:n02", "name:train", "name:rain*", 'name:"train*"'],
        *[
            "name:train?*",
            "queue:g",
            "id:1",
            "id:120",
            "id:13-20",
            "mem>85%",
            "mem>3G",
            "near-limit",
            "'idle'",
        ],
        # What is not known matches neither way.
        *["exit:0", "exit!=0", "-exit:0", "exit>0", "-exit>0", "left<1h", "-left<1h", "time>1%"],
    ],
)
def test_does_not_match(text):
    assert not matches(text)


def test_users_who_differ_only_in_case_stay_apart():
    assert not matches("user:ana", user="Ana")
    (term,) = parse("user:Ana", is_user=lambda name: name == "Ana")
    assert term.values == {"Ana"}


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("user:", "user:ana"),
        ("user:ana,", "user:ana"),
        ('user:""', "user:ana"),
        ("user: state:running", "user:ana"),
        ("user: idle", "user:ana"),
        ("-user: idle", "user:ana"),
        ("user!= train", "user:ana"),
        ("user:a*", "whole names"),
        ("user:!ana", "everyone else"),
        ("user>ana", "user:ana"),
        ("usr:ana", "there is no filter 'usr'"),
        ("state:r", "running, resuming"),
        ("state:flying", "not a state"),
        ("node:n[01-", "not a node set"),
        ("node:n01,", r"n\[01-04\]"),
        ("node:n[1-999999999]", "more than"),
        ("mem>", "mem>4G"),
        ("mem>80", "no unit"),
        ("mem:4G", "mem>4G"),
        ("mem>nan%", "not a size"),
        ("time>30", "no unit"),
        ("time>1:30", "ambiguous"),
        ("exit:x", "exit:0"),
        ("id:20-10", "id:12"),
        ("id:10-", "id:12"),
        ("id:1-999999999", "at most"),
        ("-name:*a*,*b*,*c* " * 11, "at most 32 names and patterns in all"),
        ('name:"my job', "quote"),
        ("-", "not finished"),
        (">4G", "not finished"),
        ("a\0b", "control"),
        ("x " * (filters.MAX_TERMS + 1), "at most"),
        ("x" * (filters.MAX_LENGTH + 1), "at most"),
    ],
    ids=lambda value: value[:24].encode("unicode_escape").decode(),
)
def test_refuses_with_a_hint(text, hint):
    with pytest.raises(UsageError, match=hint):
        parse(text)


@pytest.mark.parametrize("text", ["", " \n", "ana", "user:ana idel", "-ana", "not idle"])
def test_an_action_takes_no_empty_or_loose_filter(text):
    with pytest.raises(UsageError):
        must_be_exact(parse(text))


def test_which_filters_bring_in_finished_jobs():
    assert all(asks_for_finished(parse(text)) for text in ("state:error", "finished", "exit!=0"))
    assert not any(asks_for_finished(parse(text)) for text in ("", "-error", "running", "name:error"))


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["name:my job", "idle"], 'name:"my job" idle'),
        (["user:ana state:running"], "user:ana state:running"),
        (["name:train idle"], "name:train idle"),
        (["name:train user:ana"], "name:train user:ana"),
        (["name:train*"], "name:train*"),
    ],
)
def test_shell_words_are_joined(words, text):
    assert join_words(words) == text


def test_many_stars_take_no_time():
    assert not matches("name:" + "*a" * 2000 + "b", name="a" * 4000)


PIECES = [
    *filters._EXAMPLES,
    *filters.FLAGS,
    *":<>=!-,*%\"'[] \t.",
    "ana",
    "n0",
    "1",
    "80",
    "G",
    "h",
    "é",
    "٣",
]


@settings(derandomize=True, max_examples=1500, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=9).map("".join))
def test_any_text_is_read_or_refused(text):
    try:
        terms = parse(text)
    except UsageError as error:
        assert str(error).replace("\n", "").isprintable()
    else:
        assert bool(terms) == bool(text.strip())
        matches(text)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text("abA*.[", min_size=1, max_size=5), st.text("abA*.[", max_size=5))
def test_a_quoted_name_matches_itself_only_and_negation_is_its_opposite(wanted, name):
    same = wanted.lower() == name.lower()
    assert matches(f'name:"{wanted}"', name=name) is same
    assert matches(f'-name:"{wanted}"', name=name) is not same
