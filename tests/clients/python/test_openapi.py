"""The OpenAPI description against a real broker: its routes, who may use them, and what they take and give."""

import base64
import json
import re
import socket
import time
from urllib.parse import urlencode

import pika
import pytest
from jsonschema import Draft202012Validator

from api import call, make_durable
from servers import HOST, PATIENCE_SECONDS, ROOT
from test_monitoring import running_cluster

SOURCE = ROOT / "src/backoffice"


class Description:
    """The OpenAPI document that a broker serves."""

    def __init__(self, text):
        self.text = text
        # A client must allow for new fields, but here one that is not described is a fault.
        self.spec = json.loads(
            text, object_hook=lambda it: it | {"additionalProperties": False} if "properties" in it else it
        )
        self.operations = {
            operation["operationId"]: (method.upper(), path, operation)
            for path, methods in self.spec["paths"].items()
            for method, operation in methods.items()
        }

    def resolved(self, part):
        if "$ref" not in part:
            return part
        _, _, section, name = part["$ref"].split("/")
        return self.spec["components"][section][name]

    def validate(self, value, schema):
        Draft202012Validator.check_schema(schema)
        Draft202012Validator({**schema, "components": self.spec["components"]}).validate(value)


@pytest.fixture
def description(broker):
    return Description(call(broker, "GET", "/api/openapi.json").text)


def filled(path):
    return re.sub(r"\{\w+\}", "x", path)


class Tour:
    """Calls operations by their IDs, and checks each request and each reply against the description."""

    def __init__(self, broker, description):
        self.broker = broker
        self.description = description
        self.succeeded = set()

    def __call__(self, operation_id, body=None, /, *, refusal=None, **arguments):
        resolved, validate = self.description.resolved, self.description.validate
        method, path, operation = self.description.operations[operation_id]
        parameters = {it["name"]: it for it in map(resolved, operation.get("parameters", []))}
        assert all(name in arguments for name, it in parameters.items() if it.get("required"))
        for name, value in arguments.items():
            validate(value, parameters[name]["schema"])
        if body is not None:
            validate(body, operation["requestBody"]["content"]["application/json"]["schema"])
        query = {name: json.dumps(it).strip('"') for name, it in arguments.items() if parameters[name]["in"] == "query"}
        reply = call(self.broker, method, f"{path.format(**arguments)}?{urlencode(query)}", body)

        assert reply.status == refusal if refusal else str(reply.status) in operation["responses"], reply.text
        if not refusal:
            self.succeeded.add(operation_id)
        content = resolved(operation["responses"]["default" if refusal else str(reply.status)]).get("content")
        if not content:
            assert reply.text == ""
            return None
        kind = reply.headers.get_content_type()
        value = reply.json() if kind == "application/json" else reply.text
        validate(value, content[kind]["schema"])
        return value

    def first(self, operation_id, /, **arguments):
        """Waits for an item, since an empty list would fit any schema."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (items := self(operation_id, **arguments)["items"]):
            assert time.monotonic() < deadline, f"{operation_id} stays empty"
            time.sleep(0.01)
        return items[0]


def test_the_description_has_exactly_the_routes_and_methods_that_there_are(broker, description):
    code = "".join(file.read_text() for file in SOURCE.rglob("*.rs"))
    assert set(re.findall(r', path = "(/.*?)"', code)) == set(description.spec["paths"])
    assert not re.findall(r'\.route\(\s*"/api/', code), "a route that is added with .route() has no description"
    for path, methods in description.spec["paths"].items():
        reply = call(broker, "OPTIONS", filled(path))
        assert reply.status == 405, path
        assert set(reply.headers["Allow"].lower().split(",")) - {"head"} == set(methods), path


def test_every_reference_in_the_description_leads_somewhere(description):
    references = set(re.findall(r'"\$ref":\s*"(.*?)"', description.text))
    assert references
    for reference in references:
        assert description.resolved({"$ref": reference}), reference


def test_each_operation_needs_the_role_that_is_described(broker, description):
    for name in ["monitor", "admin"]:
        assert call(broker, "POST", "/api/users", {"name": name, "password": "p", name: True}).status == 201
    monitor = {"Authorization": "Basic " + base64.b64encode(b"monitor:p").decode()}
    for operation_id, (method, path, operation) in description.operations.items():
        security = operation.get("security", description.spec["security"])
        statuses = [call(broker, method, filled(path), headers=login).status for login in [None, monitor]]
        assert (statuses[0] == 401) == bool(security), operation_id
        assert (statuses[1] == 403) == ({"basic": ["administrator"]} in security), operation_id


def visit_all(tour):
    for part in [visit_connections, visit_subjects, visit_backlogs, visit_streams, visit_amqp, visit_settings]:
        part(tour)
    visit_overview(tour)


def test_every_operation_takes_and_gives_what_is_described(broker, description):
    tour, for_clusters = Tour(broker, description), {"getCluster", "balanceCluster", "upgradeCluster"}
    visit_all(tour)
    for operation_id in for_clusters:
        tour(operation_id, refusal=404)
    tour("removeClusterNode", address="a:1", refusal=404)
    assert tour.succeeded == set(description.operations) - for_clusters - {"removeClusterNode"}


def test_a_node_of_a_cluster_takes_and_gives_what_is_described(tmp_path):
    with running_cluster(tmp_path) as (_, node, _):
        tour = Tour(node, Description(call(node, "GET", "/api/openapi.json").text))
        nodes = tour("getCluster")["nodes"]
        assert [it["role"] for it in nodes] == ["serving"] * 3
        tour("removeClusterNode", address=nodes[0]["address"], refusal=409)
        tour("balanceCluster")
        tour("upgradeCluster")
        visit_all(tour)


def visit_connections(tour):
    with socket.create_connection((HOST, tour.broker.ports["nats"])) as client:
        client.sendall(b'CONNECT {"name": "desk"}\r\nSUB ticks.* workers 1\r\n')
        connection = tour.first("listSubscriptions", search="desk")["connection"]
        tour.first("listSubscriptions", connection=connection)
        tour.first("listConnections", sort="missed", offset=0, limit=1000)
        tour("getConnection", id=connection)
        tour("closeConnection", id=connection)
        tour.first("listClosedConnections", by="broker")
    tour("getConnection", id="x", refusal=400)


def visit_subjects(tour):
    tail = tour("tail", pattern="ticks")["tail"]
    choices = {"latest": True, "qos": 9, "priority": 0, "ttl": "1h"}
    tour("publish", {"subject": "ticks.a", "payload": "1", "headers": {"Lang": "en"}, **choices})
    tour("publish", {"channel": "news", "payload_base64": "/wA=", **choices})
    tour.first("tail", pattern="ticks", tail=tail)
    tour.first("listFamilies")
    assert tour.first("listLastValues", pattern="news", channel=True, max_bytes=1)["payload_hex"] == "ff"
    tour("deleteLastValues", pattern="*")


def visit_backlogs(tour):
    tour("setPolicy", {"subjects": "jobs", "max_messages": 1, "overflow": "drop-oldest", "dead_letter": "dead"})
    make_durable(tour.broker, "audit", "orders")
    tour("publish", {"subject": "orders", "persistent": True})
    for _ in range(3):
        tour("publish", {"subject": "jobs", "queue": True})
    dead = tour.first("listBacklogs", kind="queue", name="dead", sort="in_rate")["id"]
    letter = tour.first("peek", id=dead, after="0", limit=1)
    assert letter["returns_to"]
    assert tour("sendBack", {"message": letter["id"]}, id=dead)["sent"] == 1

    tour("publish", {"subject": "later", "delay": "1h", "schedule_id": "a", "order_key": "b"})
    scheduled = tour.first("listBacklogs", kind="scheduled")["id"]
    tour("sendNow", {"message": tour.first("peek", id=scheduled, pattern="later")["id"]}, id=scheduled)

    durable = tour.first("listBacklogs", kind="durable")["id"]
    tour("removeMessage", id=durable, message=tour.first("peek", id=durable)["id"])
    tour("purge", id=durable)
    tour("getBacklog", id=durable)
    tour("deleteBacklog", id=durable)
    tour("getBacklog", id=durable, refusal=404)


def visit_streams(tour):
    audit = {"config": {"durable_name": "audit", "ack_policy": "all"}}
    streams = [{"config": {"name": "log", "subjects": ["log.>"]}, "consumers": [audit]}]
    assert tour("importDefinitions", {"corecast_definitions": 1, "streams": streams})["changed"]["consumers"] == 1
    tour("addStream", {"name": "ships", "subjects": ["ais.>"]})
    tour("changeStream", {"max_msgs": 5}, name="ships")
    tour("publish", {"subject": "ais.north", "payload": "1", "persistent": True})
    tour.first("listStreams", sort="bytes")
    message = tour.first("readStream", name="ships", pattern="ais", since="2020-01-01T00:00:00Z")
    tour("removeStreamMessage", name="ships", sequence=message["sequence"])
    tour("purgeStream", name="ships", pattern="ais.north", exact=True, keep=1)
    tour("deleteStream", name="ships")
    tour("getStream", name="log")
    tour("exportDefinitions")
    tour("deleteStreamConsumer", name="log", consumer=tour.first("listStreamConsumers", name="log")["name"])


def visit_amqp(tour):
    tour("addVirtualHost", {"name": "shop"})
    tour.first("listVirtualHosts")
    tour("deleteVirtualHost", name="shop")
    tour("addExchange", {"name": "events", "type": "topic"})
    tour("addQueue", {"name": "work", "arguments": {"x-max-length": 5}})
    tour("addBinding", {"source": "events", "destination": "work", "destination_type": "queue", "routing_key": "#"})
    with pika.BlockingConnection(pika.ConnectionParameters(HOST, tour.broker.ports["amqp"])) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.basic_publish("events", "a", b"x", pika.BasicProperties(reply_to="desk", headers={"n": 1}))
    tour.first("peek", id=tour.first("listBacklogs", kind="amqp")["id"])
    tour.first("listExchanges", virtual_host="/")
    tour("importDefinitions", tour("exportDefinitions"))
    tour("deleteBinding", id=tour.first("listBindings", virtual_host="/", source="events", destination="work")["id"])
    tour("deleteExchange", virtual_host="/", name="events")


def visit_settings(tour):
    tour("setPolicy", {"subjects": "a", "declared": ["a.b"], "max_bytes": "1 MiB", "ack_timeout": "5s", "qos": 1})
    tour("changePolicy", {"qos": None, "ttl": "1m"}, id=tour.first("listPolicies")["id"])
    tour("deletePolicy", id=tour.first("listPolicies")["id"])
    tour("addUser", {"name": "eye", "password": "p", "monitor": True, "amqp": {"/": {"read": ".*"}}})
    tour.first("listUsers")
    tour("changeUser", {"read": "ticks", "max_connections": 3, "amqp": {"/": None}}, name="eye")
    tour("setPassword", {"password": "q"}, name="eye")
    tour("getUser", name="eye")
    tour("readList", {"list": "ICE,ticks.*", "address": "ICE1", "channel": True})
    tour("signIn", {"name": "eye", "password": "q"})
    tour("getSession")
    tour("signOut")
    tour("deleteUser", name="eye")
    assert tour("importDefinitions", {"global_parameters": [{"name": "other", "value": 1}], "queues": []})["skipped"]


def visit_overview(tour):
    overview = tour("getOverview")
    assert overview["alarms"]
    assert overview["version"] == tour.description.spec["info"]["version"]
    tour.first("getHistory")
    tour("getMetrics")
    tour("backUp")
    tour("getHealth")
    tour("getLiveness")
    assert tour("getDescription") == json.loads(tour.description.text)
