"""The metrics, the example alerts and the dashboard, as Prometheus's own promtool judges them."""

import contextlib
import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pika
import pytest
import yaml

from api import call, make_durable
from servers import BINARY, HOST, PATIENCE_SECONDS, ROOT, Broker, free_ports

RULES = ROOT / "deploy/prometheus-alerts.yml"
ALERTS = {rule["alert"]: rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]}
DASHBOARD = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]

BACKLOG = '{kind="queue",name="jobs"}'
OTHER_NODE = '{instance="b"}'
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
    "CorecastClusterNotServing": (
        {"corecast_cluster_serving": "0x40", f"corecast_cluster_serving{OTHER_NODE}": "1x35 0x4"},
        {f"corecast_cluster_serving{OTHER_NODE}": "1x40"},
    ),
    "CorecastClusterCopyNotInStep": (
        {'corecast_cluster_lagging_copies{node="c:7500"}': "2x40"},
        {'corecast_cluster_lagging_copies{node="c:7500"}': "0x37 2x2"},
    ),
    "CorecastClusterElections": (
        {"corecast_cluster_elections_total": "2+1x40", f"corecast_cluster_elections_total{OTHER_NODE}": "2+1x40"},
        {"corecast_cluster_elections_total": "50x40", f"corecast_cluster_elections_total{OTHER_NODE}": "50x33 0 50x5"},
    ),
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


def is_balanced(status):
    return status.get("is_healthy") and all(node["leads"] == 1 for node in status["nodes"])


@contextlib.contextmanager
def running_cluster(directory):
    """Gives three nodes once all their copies are in step, and each leads one partition."""
    key, peers = directory / "key", [f"{HOST}:{port}" for port in free_ports(3)]
    key.write_bytes(subprocess.check_output([BINARY, "cluster", "key"]))
    flags = ["--peers", ",".join(peers), "--cluster-key-file", key]
    with contextlib.ExitStack() as running:

        def start(place):
            node = Broker(directory / str(place), 1, "--cluster", peers[place], *flags)
            running.callback(node.stop)
            return node

        # None is ready until all have answered.
        with ThreadPoolExecutor(len(peers)) as starters:
            nodes = list(starters.map(start, range(len(peers))))
        deadline = time.monotonic() + PATIENCE_SECONDS
        # A node answers with an error until it has read its users.
        while not is_balanced(status := call(nodes[0], "GET", "/api/cluster").json()):
            assert time.monotonic() < deadline, status
            time.sleep(0.05)
        yield nodes


@pytest.fixture(scope="module")
def cluster_metrics(tmp_path_factory):
    """Those of two nodes of a cluster."""
    with running_cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        return [call(node, "GET", "/metrics").text for node in nodes[:2]]


def test_promtool_accepts_the_metrics(metrics, cluster_metrics):
    for text in [metrics, *cluster_metrics]:
        promtool("check", "metrics", stdin=text)


def test_only_a_cluster_has_its_series_and_each_node_knows_the_lag_of_what_it_leads(metrics, cluster_metrics):
    assert "corecast_cluster_" not in metrics
    for text in cluster_metrics:
        assert "\ncorecast_cluster_serving 1\n" in text
        assert "\ncorecast_cluster_led_groups 1\n" in text
        assert text.count("corecast_cluster_lag_bytes{") == 3


def test_every_metric_and_reason_that_the_alerts_and_the_dashboard_name_exists(metrics, cluster_metrics):
    queries = [*QUERIES, *(rule["expr"] for rule in ALERTS.values()), json.dumps(DASHBOARD["templating"])]
    named = set(re.findall(r"\b(?:corecast|process)_\w+", " ".join(queries)))
    assert len(named) > 30
    assert named <= set(re.findall(r"^\w+", metrics + cluster_metrics[0], re.MULTILINE))
    for name, reasons in re.findall(r'(\w+)\{reason=~?"(.*?)"', " ".join(queries)):
        assert all(f'{name}{{reason="{reason}"}}' in metrics for reason in reasons.split("|"))


def test_the_docs_list_exactly_the_metrics_that_there_are(metrics, cluster_metrics):
    listed = set(re.findall(r"`((?:corecast|process)_\w+)", (ROOT / "docs/monitoring.md").read_text()))
    assert listed == set(re.findall(r"^# TYPE (\w+)", metrics + cluster_metrics[0], re.MULTILINE))


def test_promtool_accepts_the_alerts_and_each_says_what_is_wrong_and_what_to_do():
    promtool("check", "rules", "--lint-fatal", RULES)
    assert all(rule["annotations"].keys() == {"summary", "remedy"} for rule in ALERTS.values())


def test_promtool_accepts_the_dashboards_queries(tmp_path):
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(QUERIES)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")


def with_target(series):
    target = 'job="corecast"}' if OTHER_NODE in series else 'job="corecast",instance="a"}'
    return (series[:-1] + "," if "{" in series else series + "{") + target


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_fires_on_its_trouble_and_not_on_a_near_miss(alert, tmp_path):
    def case(series, firing):
        labelled = {with_target(it): values for it, values in series.items()}
        instance = "" if alert.startswith("CorecastCluster") else "a"
        count = f'count(ALERTS{{alertname="{alert}",alertstate="firing",instance="{instance}"}}) or vector(0)'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in labelled.items()],
            "promql_expr_test": [{"expr": count, "eval_time": "40m", "exp_samples": [{"value": firing}]}],
        }

    trouble, relief = CASES[alert]
    tests = {"rule_files": [str(RULES)], "tests": [case(trouble, 1), case(trouble | relief, 0)]}
    (tmp_path / "tests.yml").write_text(json.dumps(tests))
    promtool("test", "rules", tmp_path / "tests.yml")
