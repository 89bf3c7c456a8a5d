"""The metrics, the example alerts and the dashboard, as Prometheus's own promtool judges them."""

import json
import re
import subprocess

import pika
import pytest
import yaml

from api import call, make_durable
from servers import HOST, ROOT

RULES = ROOT / "deploy/prometheus-alerts.yml"
ALERTS = {rule["alert"]: rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]}
DASHBOARD = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]

BACKLOG = '{kind="queue",name="jobs"}'
# For each alert: series that must raise it, and those that must not once they replace their namesakes.
# `a+bxN` is a, and then b more each minute.
CASES = {
    "CorecastDown": ({"up": "0x40"}, {"up": "1x39 0"}),
    "CorecastRestarting": ({"process_start_time_seconds": "1+1x40"}, {"process_start_time_seconds": "1x35 2x5"}),
    "CorecastDiskFull": ({"corecast_disk_full": "0x39 1"}, {"corecast_disk_full": "1x39 0"}),
    "CorecastDiskFilling": ({"corecast_disk_free_bytes": "200-1x40"}, {"corecast_disk_free_bytes": "900x20 100x20"}),
    "CorecastDiskBehind": ({"corecast_disk_behind": "1x40"}, {"corecast_disk_behind": "0x38 1 1"}),
    "CorecastSlowSyncs": (
        {
            f'corecast_sync_duration_seconds_bucket{{le="{le}"}}': f"0+{n}x40"
            for le, n in [(0.1, 90), (0.5, 100), ("+Inf", 100)]
        },
        {'corecast_sync_duration_seconds_bucket{le="0.1"}': "0+100x40"},
    ),
    "CorecastConnectionsNearLimit": (
        {"corecast_connections": "95x40", "corecast_max_connections": "100x40"},
        {"corecast_connections": "85x40"},
    ),
    "CorecastMemoryNearBudget": (
        {'corecast_shard_memory_bytes{shard="1"}': "90x40", 'corecast_shard_max_memory_bytes{shard="1"}': "100x40"},
        {'corecast_shard_memory_bytes{shard="1"}': "80x40"},
    ),
    "CorecastShardBusy": (
        {'corecast_shard_cpu_seconds_total{shard="1"}': "0+58x40"},
        {'corecast_shard_cpu_seconds_total{shard="1"}': "0+50x40"},
    ),
    "CorecastReceiversMissMessages": (
        {f'corecast_dropped_messages_total{{reason="{reason}"}}': "0+60x40" for reason in ["shed", "replaced"]},
        {'corecast_dropped_messages_total{reason="shed"}': "9x40"},
    ),
    "CorecastBacklogMissesMessages": (
        {f'corecast_dropped_messages_total{{reason="{reason}"}}': "0+1x40" for reason in ["backlog_full", "shed"]},
        {'corecast_dropped_messages_total{reason="backlog_full"}': "9x40"},
    ),
    "CorecastBacklogFull": (
        {f'corecast_refused_messages_total{{reason="{reason}"}}': "0+1x40" for reason in ["backlog_full", "forbidden"]},
        {'corecast_refused_messages_total{reason="backlog_full"}': "9x40"},
    ),
    "CorecastDeadLetters": (
        {'corecast_dead_messages_total{reason="rejected"}': "0+1x40"},
        {'corecast_dead_messages_total{reason="rejected"}': "0x36 1x4"},
    ),
    "CorecastBacklogUnattended": (
        {f"corecast_backlog_waiting_messages{BACKLOG}": "1+1x40", f"corecast_backlog_consumers{BACKLOG}": "0x40"},
        {f"corecast_backlog_waiting_messages{BACKLOG}": "9x40"},
    ),
    "CorecastConsumersBehind": (
        {
            f"corecast_backlog_oldest_message_age_seconds{BACKLOG}": "0+60x40",
            f"corecast_backlog_consumers{BACKLOG}": "2x40",
        },
        {f"corecast_backlog_consumers{BACKLOG}": "0x40"},
    ),
    "CorecastStreamMissesMessages": (
        {'corecast_stream_missed_messages_total{stream="ships"}': "0+1x40"},
        {'corecast_stream_missed_messages_total{stream="ships"}': "9x40"},
    ),
    "CorecastLoginsFailing": ({"corecast_failed_logins_total": "0+60x40"}, {"corecast_failed_logins_total": "0+1x40"}),
}


def promtool(*args, stdin=None):
    done = subprocess.run(["promtool", *args], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def metrics(broker):
    """Those of a broker that has a backlog of each kind and a stream, with names that need escaping."""
    stream = {"config": {"name": 'é"'}, "consumers": [{"config": {"durable_name": '"', "ack_policy": "all"}}]}
    assert call(broker, "POST", "/api/definitions", {"corecast_definitions": 1, "streams": [stream]}).status == 200
    make_durable(broker, 'say "é"', "orders")
    for message in [{"subject": "orders", "persistent": True}, {"subject": "jobs", "queue": True}]:
        assert call(broker, "POST", "/api/publish", message).json() == {"backlogs": 1}
    with pika.BlockingConnection(pika.ConnectionParameters(HOST, broker.ports["amqp"])) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.basic_publish("", channel.queue_declare('\\"} 1 #\t\\', durable=True).method.queue, b"x")
    text = call(broker, "GET", "/metrics").text
    assert text.count("corecast_backlog_consumers{") == 3
    return text


def test_promtool_accepts_the_metrics(metrics):
    promtool("check", "metrics", stdin=metrics)


def test_every_metric_and_reason_that_the_alerts_and_the_dashboard_name_exists(metrics):
    queries = [*QUERIES, *(rule["expr"] for rule in ALERTS.values()), json.dumps(DASHBOARD["templating"])]
    named = set(re.findall(r"\b(?:corecast|process)_\w+", " ".join(queries)))
    assert len(named) > 30
    assert named <= set(re.findall(r"^\w+", metrics, re.MULTILINE))
    for name, reasons in re.findall(r'(\w+)\{reason=~?"(.*?)"', " ".join(queries)):
        assert all(f'{name}{{reason="{reason}"}}' in metrics for reason in reasons.split("|"))


def test_the_docs_list_exactly_the_metrics_that_there_are(metrics):
    listed = set(re.findall(r"`((?:corecast|process)_\w+)", (ROOT / "docs/monitoring.md").read_text()))
    assert listed == set(re.findall(r"^# TYPE (\w+)", metrics, re.MULTILINE))


def test_promtool_accepts_the_alerts_and_each_says_what_is_wrong_and_what_to_do():
    promtool("check", "rules", "--lint-fatal", RULES)
    assert all(rule["annotations"].keys() == {"summary", "remedy"} for rule in ALERTS.values())


def test_promtool_accepts_the_dashboards_queries(tmp_path):
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(QUERIES)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_fires_on_its_trouble_and_not_on_a_near_miss(alert, tmp_path):
    def case(series, firing):
        target = 'job="corecast",instance="a"}'
        labelled = {(it[:-1] + "," if "{" in it else it + "{") + target: values for it, values in series.items()}
        count = f'count(ALERTS{{alertname="{alert}",alertstate="firing",instance="a"}}) or vector(0)'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in labelled.items()],
            "promql_expr_test": [{"expr": count, "eval_time": "40m", "exp_samples": [{"value": firing}]}],
        }

    trouble, relief = CASES[alert]
    tests = {"rule_files": [str(RULES)], "tests": [case(trouble, 1), case(trouble | relief, 0)]}
    (tmp_path / "tests.yml").write_text(json.dumps(tests))
    promtool("test", "rules", tmp_path / "tests.yml")
