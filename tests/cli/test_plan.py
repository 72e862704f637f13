"""`kvrelay plan`, on costs from a file and from a running cluster."""

import re
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from kvrelay_cli.main import main
from kvrelay_cli.plan import inputs, trial
from kvrelay_cli.plan.kinds import read_kinds, write_kinds
from tests.helm import chart
from tests.support.plans import COSTS_FILE, SMALL

LOAD = "--rate 6 --prompt-tokens 500 --output-tokens 20 --max-ttft-ms 1500 --max-mean-gap-ms 60"
GIVEN = f"--costs {COSTS_FILE} {LOAD}"


@pytest.fixture(autouse=True)
def short_trials_in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(trial, "LEAST_REQUESTS", 200)
    monkeypatch.setattr(inputs, "MOST_REQUESTS", 600)
    monkeypatch.chdir(tmp_path)


def plan(words, exit_code=0):
    result = CliRunner().invoke(main, ["plan", *words.split()], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def row(output, name):
    [line] = re.findall(rf"^ *{name} +(.*\S)", output, re.M)
    return re.split(" {2,}", line)


def met(words):
    return float(row(plan(words), "Met the targets, %")[0])


@pytest.mark.thorough
def test_the_pools_meet_the_targets_and_no_smaller_ones_do():
    output = plan(f"{GIVEN} --values values.yaml --plot plan.svg")
    prefill = int(row(output, "Prefill workers")[0].split()[0])
    decode, colocated = (int(each.split()[0]) for each in row(output, "Decode workers"))
    assert prefill > 6 * 0.52  # So many are busy on average.
    assert row(output, "Price an hour") == [str(prefill + decode), str(colocated)]
    assert met(f"{GIVEN} --prefill {prefill} --decode {decode}") >= 90
    assert met(f"{GIVEN} --prefill {prefill - 1} --decode {decode}") < 90
    assert met(f"{GIVEN} --prefill 0 --decode {colocated}") >= 90
    assert met(f"{GIVEN} --prefill 0 --decode {colocated - 1}") < 90
    assert "small colocated" in Path("plan.svg").read_text()
    assert output.endswith(Path("values.yaml").read_text())


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("prefill", [0, 3])
def test_the_chart_runs_the_pools_of_the_values_and_no_others(prefill):
    plan(f"{GIVEN} --prefill {prefill} --decode 5 --values values.yaml")
    rendered = chart.render(file=Path("values.yaml").resolve())
    replicas = {
        name.removeprefix("kvrelay-"): each["spec"]["replicas"]
        for name, each in rendered["Deployment"].items()
    }
    assert replicas == {"gateway": 2, "decode": 5} | ({"prefill": 3} if prefill else {})
    decode = chart.container(rendered, "decode")
    assert "--target-gap-ms 60" in " ".join(decode["args"])
    assert decode["resources"]["limits"]["cpu"] == 4


@pytest.mark.thorough
def test_each_role_gets_the_kind_that_does_its_work_cheapest():
    costs = SMALL.step_seconds.model_copy(update={"prompt_token": 0.0001})
    write_kinds(
        {"fast": SMALL.model_copy(update={"price": 2.0, "step_seconds": costs})}, "more.yaml"
    )
    output = plan(f"{LOAD} --costs {COSTS_FILE},more.yaml")
    assert row(output, "Prefill workers")[0] == "1 of fast"
    assert row(output, "Decode workers")[0] == "1 of small"


def test_a_shared_beginning_is_computed_once():
    output = plan(f"{GIVEN} --shared-tokens 448 --prefill 1 --decode 1")
    assert row(output, "Prompt tokens cached, %") == ["90"]
    assert float(row(output, "Met the targets, %")[0]) >= 90


@pytest.mark.thorough
def test_a_part_of_a_large_fleet_stands_for_the_whole():
    large = f"{GIVEN} --rate 600 --decode 60"
    assert met(f"{large} --prefill 400") >= 90
    assert met(f"{large} --prefill 220") < 50
    assert met(f"{large} --prefill 400 --decode 20") < 50


@pytest.mark.parametrize("pools", ["--prefill 3 --decode 3", "--prefill 0 --decode 3"])
def test_pools_that_fall_behind_meet_no_target_however_lax(pools):
    assert met(f"{GIVEN} --max-ttft-ms 600000 --max-mean-gap-ms 9000 {pools}") == 0
    assert "needs --max-ttft-ms" in plan(GIVEN.replace("--max-ttft-ms 1500", ""), 1)


def with_trace(requests):
    """Each request is its time in ms, and its tokens in and out. Returns the flags."""
    rows = "".join(f"{due},{prompt},{answer}\n" for due, prompt, answer in requests)
    Path("trace.csv").write_text(f"timestamp,input_length,output_length\n{rows}")
    return f"--costs {COSTS_FILE} --trace trace.csv"


def test_a_trace_keeps_its_bursts():
    given = with_trace((60_000 * (number // 10), 500, 20) for number in range(30))
    output = plan(f"{given} --max-ttft-ms 1200")
    assert row(output, "Prefill workers")[0] == "5 of small"  # Each has time for two prompts.


def test_pools_must_keep_up_with_a_trace_that_outlasts_their_trial(monkeypatch):
    """Its prompts keep 5.2 workers busy."""
    monkeypatch.setattr(inputs, "MOST_REQUESTS", 100)
    given = with_trace((100 * number, 500, 2) for number in range(1000)) + " --max-ttft-ms 60000"
    assert met(f"{given} --prefill 5 --decode 1") == 0
    assert row(plan(given), "Prefill workers")[0] == "6 of small"


def test_a_long_trace_is_planned_by_its_most_tokens_and_not_its_most_requests(monkeypatch):
    monkeypatch.setattr(inputs, "MOST_REQUESTS", 100)
    monkeypatch.setattr(inputs, "PEAK_SECONDS", 10)
    short = [(100 * number, 50, 2) for number in range(200)]
    long = [(20_000 + 125 * number, 500, 2) for number in range(200)]  # For 4.2 workers.
    output = plan(f"{with_trace(short + long)} --max-ttft-ms 60000")
    assert int(re.search(r"from (\d+) s", output)[1]) >= 20
    assert row(output, "Prefill workers")[0] == "5 of small"


def test_a_kind_that_cannot_hold_a_request_is_left_out_and_shortens_none():
    write_kinds({"tiny": SMALL.model_copy(update={"max_model_len": 256})}, "more.yaml")
    given = with_trace((1000 * number, 500, 2) for number in range(10))
    output = plan(f"{given} --costs more.yaml --max-ttft-ms 2000")
    assert "tiny is left out: a request has 502 tokens, above its 256" in output
    assert "are cut" not in output
    assert row(output, "Decode workers") == ["1 of small"] * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-ttft-ms 100", "even alone, a prompt of 500 tokens takes 52"),
        ("--prompt-tokens 5000", "make 5020, above the 4096 of small"),
        ("--prefill 1", "--prefill and --decode go together"),
        ("--plot plan.bmp", "does not end in .png"),
        (f"--costs {COSTS_FILE},{COSTS_FILE}", "two kinds named small"),
        (f"--values {COSTS_FILE}", "--values"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(flags, message):
    assert message in plan(f"{GIVEN} {flags}", 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("price: 1.0", "price: $1", "kinds.small.price is '$1'"),
        ("price: 1.0", "price: 1,5", "kinds.small.price is '1,5'"),
        ("price: 1.0", "prize: 1.0", "kinds.small.prize"),
        ("stream: 0.002", "stream: -1", "step_seconds.stream is -1"),
        ("stream: 0.002", "stream: .nan", "step_seconds.stream is nan"),
        ("    price", "\tprice", "not valid YAML at line 5"),
        ("version: 1", "version: 2", "version is 2"),
        ("kinds:", "kinds:\n  small: {}", "line 4: a field is given twice"),
        ("price: 1.0", "price: !!timestamp x", "not valid YAML"),
        pytest.param(COSTS_FILE.read_text(), "", "version: field required", id="empty"),
    ],
)
def test_a_mistake_in_a_costs_file_is_named(old, new, message):
    Path("costs.yaml").write_text(COSTS_FILE.read_text().replace(old, new))
    assert message in plan(f"{LOAD} --costs costs.yaml", 1)


@pytest.mark.thorough
def test_costs_are_measured_on_a_cluster_and_planned_with(fleet):
    client = fleet.start()
    assert "has made 50 steps" in plan(f"--url {client.url} {LOAD}", 1)
    client.complete([5] * 100, max_tokens=100, ignore_eos=True)
    plan(f"measure --url {client.url} --seconds 0 -o so-far.yaml")
    plan(f"measure --url {client.url} --seconds 6")
    for name in ("so-far.yaml", "costs.yaml"):
        [kind] = read_kinds(name).values()
        assert (kind.computes_prompts, kind.generates, kind.kv_blocks) == (True, True, 256)
        assert kind.values == {"resources": {"limits": {"cpu": 1}}, "args": ["--kv-tokens", 4096]}
        assert yaml.safe_load(Path(name).read_text())["version"] == 1
    easy = "--rate 0.5 --prompt-tokens 50 --output-tokens 5 --max-ttft-ms 600000"
    for source in (f"--url {client.url}", "--costs costs.yaml"):
        assert row(plan(f"{source} {easy}"), "Devices") == ["2", "1"]
